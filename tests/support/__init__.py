"""What the tests share, apart from fixtures."""

import pytest

pytest.register_assert_rewrite("support.comparisons")
