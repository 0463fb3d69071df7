"""Has OLMo-core say how much of each file a source mixture reads.

Its instances are the first of each file. A source that is repeated lists its files again.
"""

import dataclasses
from typing import Any

from olmo_resume.compat.olmo_core.data import CoreData
from olmo_resume.compat.olmo_core.files import Files, Finder, count_tokens, library_errors
from olmo_resume.data.table import Header, Table

_OTHERWISE = (
    "To go on with other data from its start, pass --data.paths and --restore_dataloader=false."
)


def mixture_table(data: CoreData, finder: Finder) -> tuple[Files, Table]:
    dataset, dtype = data.dataset, data.dataset.get_dtype()
    recipe = dataclasses.replace(dataset.source_mixture_config, quiet=True, render_tables=False)
    sources, tokens = recipe.source_list.sources, dict[str, int]()
    for source in sources:
        paths = finder.wanted(finder.matches(source.paths, f"the source {source.source_name}"))
        tokens |= zip(paths, count_tokens(paths, dtype), strict=True)
        source._resolved_paths = paths
    # The library would ask for each size twice more, and one at a time.
    recipe._count_tokens_for_file = lambda path, npdtype: tokens[path]
    with library_errors("mix these files", _OTHERWISE):
        if data.rounds_shares:
            mixture = recipe.build(npdtype=dtype, sequence_length=dataset.sequence_length)
            shares = mixture.selected_path_tokens()
        else:
            shares = [each for source in sources for each in _exact_shares(recipe, source, tokens)]
        used = _as_dataset(dataset, [share for share in shares if share.tokens])
        # Before 3.0, the files of which nothing is read were in the fingerprint too.
        earlier = _as_dataset(dataset, shares).fingerprint
        header = Header(
            origin=earlier if earlier == data.fingerprint else used.fingerprint,
            sequence_length=dataset.sequence_length,
            tokens=[tokens[path] for path in used.paths],
            instances=[stop - start for start, stop in used.offsets],
        )
    return Files(list(used.paths), None), Table(header)


def _exact_shares(recipe: Any, source: Any, tokens: dict[str, int]) -> list[Any]:
    from olmo_core.data.source_mixture import SourceTokenDetails

    details = SourceTokenDetails(
        config=source,
        population=sum(tokens[path] for path in source.resolved_paths),
        num_selected=int(recipe.requested_tokens * source.target_ratio),
    )
    return recipe.get_paths_and_tokens_for_source(source, details, npdtype=None)


def _as_dataset(config: Any, shares: list[Any]) -> Any:
    from olmo_core.data.numpy_dataset import NumpyFSLDatasetMixture

    return NumpyFSLDatasetMixture(
        *(share.path for share in shares),
        path_offset_index={(share.path, n): share.tokens for n, share in enumerate(shares)},
        seed=config.source_mixture_config.seed,
        sequence_length=config.sequence_length,
        max_target_sequence_length=config.max_target_sequence_length,
        vocab_size=config.tokenizer.vocab_size,
        pad_token_id=config.tokenizer.pad_token_id,
        eos_token_id=config.tokenizer.eos_token_id,
        bos_token_id=config.tokenizer.bos_token_id,
        dtype=config.get_dtype(),
    )
