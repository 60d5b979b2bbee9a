"""Renews the files that follow from the packaged rules. Loading the rules fails if they have a mistake."""

from convkit.language import loading
from convkit.report.support import support_table

table = support_table(loading.load_rules())
(loading.DATA / "docs" / "ops.md").write_text(f"{table}\n", "utf-8")
loading.CHECKED.write_text(f"{loading.fingerprint(loading.BUILTIN)}\n")
