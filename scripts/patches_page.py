"""The generated part of docs/patches.md, from the table of patches."""

from ampshim.core.torch_patches.rows import Fix, Patch, When
from ampshim.core.torch_patches.table import TABLE

_HEADER = "| Target | Private | Engine | Fix | Why |\n|---|---|---|---|---|"


def markdown() -> str:
    parts = []
    for when in When:
        rows = [_row(fix, patch) for fix in TABLE for patch in fix.patches if patch.when is when and patch.target]
        parts += [f"## {when.value}", "\n".join([_HEADER, *rows])] if rows else []
    return "\n\n".join(parts)


def _row(fix: Fix, patch: Patch) -> str:
    names = ", ".join(" or else ".join(f"`{name}`" for name in path.split("|")) for path in patch.paths)
    engine = patch.only or (fix.engines[0].name if len(fix.engines) == 1 else "both")
    private, skip = "yes" if patch.is_private else "no", f"`{fix.name}`" if fix.symptom else ""
    return f"| In `{patch.module}`: {names} | {private} | {engine} | {skip} | {patch.reason} |"
