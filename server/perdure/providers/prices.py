"""Prices and context windows, from the data that ships inside genai-prices."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from perdure.kernel import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


@dataclass(frozen=True, slots=True)
class Listing:
    """One model's entry in a vendor's price list."""

    vendor: Provider
    model: ModelInfo

    @property
    def context_window(self) -> int | None:
        return self.model.context_window

    def priced(self, usage: Usage) -> Usage:
        """`usage` with its cost. It has none if the server counted nothing, or counts that don't add up."""
        import genai_prices

        if not usage.total_tokens:
            return usage
        try:
            counts = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cache_read_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            return replace(usage, cost_usd=float(self.model.calc_price(counts, self.vendor).total_price))
        except ValueError:
            return usage


def find_listing(model: str, vendor: str, base_url: str) -> Listing | None:
    """Find `model` in the list of whoever runs `base_url` or, as that may be a proxy, in `vendor`'s."""
    from genai_prices.data_snapshot import get_snapshot

    for vendor_id, url in (None, base_url), (vendor, None):
        with contextlib.suppress(LookupError):
            return Listing(*get_snapshot().find_provider_model(model, None, vendor_id, url))
    return None
