"""Write docs/rules (or the folder named) from the rules' source."""

import sys
from pathlib import Path

from runlore.render.rule_pages import index_markdown, page_markdown
from runlore.rules import RULES

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs" / "rules"
folder.mkdir(parents=True, exist_ok=True)
(folder / "README.md").write_text(index_markdown(list(RULES.values())))
for name, rule in RULES.items():
    (folder / f"{name}.md").write_text(page_markdown(rule))
