"""The two ways to run sharded experts: gathering their weights, or sending the tokens to them."""

from dataclasses import dataclass

from optlinear.basics.sizes import format_size, format_table


@dataclass(frozen=True)
class Way:
    """What a rank needs for a step: its peak on the device, and all the bytes that it receives."""

    total_bytes: int
    traffic_bytes: int


@dataclass(frozen=True)
class ExpertWays:
    """Both ways for one step, and which to choose.

    Attributes:
        gathering, sending: Without `expert_parallel=True`, and with it.
        better: The name of the one with less traffic, unless only the other fits the device.
        most_tokens: Up to this many tokens a rank, sending has less traffic.
    """

    gathering: Way
    sending: Way
    better: str
    most_tokens: int

    @classmethod
    def compare(cls, gathering: Way, sending: Way, most_tokens: int, room: float | None) -> "ExpertWays":
        def cost(way: Way) -> tuple[bool, int]:
            return room is not None and way.total_bytes > room, way.traffic_bytes

        better = "sending" if cost(sending) < cost(gathering) else "gathering"
        return cls(gathering, sending, better, most_tokens)

    def __str__(self) -> str:
        ways = {"Gathering them": self.gathering, "Sending the tokens": self.sending}
        rows = [
            (name, format_size(way.total_bytes), format_size(way.traffic_bytes)) for name, way in ways.items()
        ]
        advice = (
            "Sending is better here: set"
            if self.better == "sending"
            else "Gathering is better here: leave out"
        )
        return (
            f"{format_table([('Experts', 'On the device', 'Traffic per step'), *rows])}\n{advice} "
            f"expert_parallel=True. Sending moves fewer bytes up to {self.most_tokens:,} tokens a rank."
        )
