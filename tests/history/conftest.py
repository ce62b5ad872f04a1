import pytest

import frame_metrics as fm


@pytest.fixture
def history(tmp_path):
    return fm.History(tmp_path / "runs")
