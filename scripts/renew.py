"""Renews the files that follow from the packaged rules. Loading the rules fails if they have a mistake."""

from convkit.language import loading, paths
from convkit.report.support import support_table

table = support_table(loading.load_rules())
(paths.DATA / "docs" / "ops.md").write_text(f"{table}\n", "utf-8")
paths.CHECKED.write_text(f"{loading.fingerprint(paths.BUILTIN)}\n")
