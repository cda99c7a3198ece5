"""Making single rows trainable: through optlinear's adapters, or PEFT's trainable tokens."""

from torch import nn

from optlinear.interop import peft_tokens
from optlinear.interop.engines import full_shape
from optlinear.interop.stock_peft import stock_configs
from optlinear.layers.ownership import ownership
from optlinear.layers.token_rows import train_token_rows
from optlinear.log import logger
from optlinear.tokens.embeddings import TokenTables


def train_rows(tables: TokenTables, ids: list[int]) -> bool:
    """Make these rows trainable under the model's adapters. Returns whether any was not yet."""
    if not ids:
        return False
    before = _parameter_count(tables.model)
    train_token_rows(tables.model, ids)
    train_peft_rows(tables.model, ids)
    return _parameter_count(tables.model) > before


def train_peft_rows(model: nn.Module, ids: list[int]) -> None:
    for name, config in stock_configs(model).items():
        # Each adapter may wrap the tables again, so they are looked up afresh.
        peft_tokens.train_rows(TokenTables(model), name, config, ids)


def describe_training(tables: TokenTables, grew: bool) -> str:
    """The end of a sentence about rows that were just written. Warns if nothing will train them."""
    if grew:
        return "; trainable"
    if any(p.requires_grad for table in TokenTables(tables.model) for p in table.outer.parameters()):
        return ""
    # A model that Init froze gives the rows to whichever adapter comes.
    if not ownership(tables.model).has_base:
        logger.warning(
            "Token rows were changed in a frozen model with no trainable adapter, so they are neither "
            "trained nor saved yet. After `get_peft_model`, call `fix_untrained_tokens(model, tokenizer)`."
        )
    return "; frozen until there is an adapter"


def _parameter_count(model: nn.Module) -> int:
    return sum(full_shape(parameter).numel() for parameter in model.parameters())
