"""The docs' snippets that need a framework."""

import pytest

from tests.support.snippets import PAGES, check_page, code_of, needs_a_framework


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and needs_a_framework(page)], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path):
    check_page(page, tmp_path)
