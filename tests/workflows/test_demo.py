"""`detbench demo`."""

from support.helpers import (
    saved,
)


def test_demo_draws_trains_and_saves_pictures(cli, folder):
    cli(
        "demo",
        "OUTPUT_DIR",
        folder,
        "SOLVER.MAX_ITER=2",
        "MODEL.DEVICE=cpu",
        "MODEL.ROI_HEADS.DETECTIONS_PER_IMG=5",
    )
    assert len(list((folder / "predictions").glob("*.png"))) == 8
    assert saved(folder)["classes"] == ["disc", "square", "triangle"]
