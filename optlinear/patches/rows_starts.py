"""Rows on their way into the table."""

from optlinear.layers.ownership import ownership
from optlinear.patches.gates import Gate
from optlinear.patches.patch import How, Patch, When
from optlinear.patches.peft import eva

_OUR_ADAPTERS = Gate(
    "Any module with our adapters", lambda model: ownership(model).adapters == "ours", "model"
)

ROWS: tuple[Patch, ...] = (
    Patch(
        ("peft:get_eva_state_dict",),
        "dataloader peft_config forward_fn adapter_name",
        when=When.FIRST_INIT,
        gate=_OUR_ADAPTERS,
        wrap=eva.get_state_dict,
        why="Watches the inputs of the layers that have our adapter",
        how=How.CODE,
    ),
    Patch(
        ("peft:initialize_lora_eva_weights",),
        "dataloader eva_state_dict adapter_name",
        when=When.FIRST_INIT,
        gate=_OUR_ADAPTERS,
        wrap=eva.initialize,
        why="Gives our adapter EVA's start and ranks",
        how=How.CODE,
    ),
)
