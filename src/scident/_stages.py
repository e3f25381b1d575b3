"""The stages of a run. One whose cells, options and software are an earlier run's is read from its folder."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from scident._keys import NOTES
from scident._notes import add_notes
from scident._workers import say
from scident.report._digest import digest, of_outputs
from scident.report._record import recorded, software
from scident.report._reopening import SavedRun

_SLOTS = ("obs", "var", "obsm", "varm", "uns")


class Stages:
    """Runs stages, and keeps account of what each made.

    Parameters
    ----------
    adata, checksum
        The cells, which stages may annotate, and a checksum of their counts.
    earlier
        An earlier run, if there is one.

    Attributes
    ----------
    done
        For each stage: the ``key`` of all that it read, and what it made.
    """

    def __init__(self, adata: AnnData, checksum: str, earlier: SavedRun | None):
        self._adata = adata
        annotations = [(slot, digest(values)) for slot, values in self._annotations().items()]
        names = digest(adata.obs_names), digest(adata.var_names)
        self._source = digest(
            [checksum, names, annotations, [*map(str, adata.uns.get(NOTES, []))], software()]
        )
        self._earlier = earlier
        self._made = {} if earlier is None else earlier.record.stages
        self.done: dict[str, dict[str, Any]] = {}

    @property
    def is_of_other_cells(self) -> bool:
        """Whether there is an earlier run, of which nothing can be reused: its cells or software differ."""
        return bool(self._made) and all(made["source"] != self._source for made in self._made.values())

    def run(
        self, name: str, options: Mapping[str, Any], step: Callable[[], dict[str, Any]], *lists: list[str]
    ) -> dict[str, Any]:
        """Return the attributes of the results that ``step`` makes. It may add sentences to the ``lists``."""
        key = digest(json.dumps([self._source, recorded(options)]))  # as text, the order of contrasts counts
        made = self._made.get(name, {})
        if made.get("key") == key and (found := self._restored(made, lists)) is not None:
            say(f"Reusing the earlier run's {name}")
        else:
            before = self._annotations()
            lengths = [len(sentences) for sentences in lists]
            n_notes = len(self._adata.uns.get(NOTES, []))
            found = step()
            made = {
                "key": key,
                "source": self._source,
                "attributes": [*found],
                "slots": [
                    slot for slot, now in self._annotations().items() if _differ(now, before.get(slot))
                ],
                "removed": [*(before.keys() - self._annotations().keys())],
                "sentences": [sentences[n:] for sentences, n in zip(lists, lengths, strict=True)],
                "notes": [*self._adata.uns.get(NOTES, [])[n_notes:]],
            }
        self.done[name] = made | {"outputs": of_outputs(made, found, self._adata)}
        return found

    def _restored(self, made: dict[str, Any], lists: tuple[list[str], ...]) -> dict[str, Any] | None:
        """Do to the cells and the lists what the stage did, unless a file that this needs is gone."""
        assert self._earlier is not None
        try:
            cells = self._earlier.annotations if made["slots"] else None
            slots = {(slot, key): getattr(cells, slot)[key] for slot, key in made["slots"]}
            found = {name: self._earlier.read(name, self._adata) for name in made["attributes"]}
            if (table := found.get("all_genes")) is not None:
                table.checked()
        except (OSError, KeyError):  # a file has changed, or could not keep a slot's name
            return None
        for slot, key in made["removed"]:
            del getattr(self._adata, slot)[key]
        for (slot, key), values in slots.items():
            getattr(self._adata, slot)[key] = values.array if slot in ("obs", "var") else values
        for sentences, added in zip(lists, made["sentences"], strict=True):
            sentences.extend(added)
        add_notes(self._adata, *made["notes"])
        return found

    def _annotations(self) -> dict[tuple[str, str], Any]:
        return {
            (slot, key): values
            for slot in _SLOTS
            for key, values in getattr(self._adata, slot).items()
            if key != NOTES and not str(key).startswith("_scvi")  # loading a model sets those anew
        }


def _differ(now: Any, before: Any) -> bool:
    """A stage replaces what it annotates, and edits nothing in place."""
    return not now.equals(before) if isinstance(now, pd.Series) else now is not before
