"""AP, step time and memory of the small recipe under each norm, one run at a time."""

import json
import subprocess

from small_recipe import RECIPE, command, parser_for, train

from detbench import load_config

BACKBONE = "MODEL.RESNETS.NORM_FUNC"
# The recipe's backbone was trained with batch norm, so GroupNorm can only follow it.
AFTER_BACKBONE = [f"MODEL.{part}.NORM_FUNC" for part in ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")]
RUNS = {
    "FrozenBN": [BACKBONE],
    "BN": [BACKBONE],
    "SyncBN": [BACKBONE],
    "ApexSyncBN": [BACKBONE],
    "GroupNorm": AFTER_BACKBONE,
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--norms", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_intermixed_args()
    batch = load_config(RECIPE, args.overrides).SOLVER.IMS_PER_BATCH
    print("| Norm | Box AP | Mask AP | s per step | MiB | on 2 processes: s per step | MiB each |")
    print("|---" * 7 + "|")
    for norm in args.norms:
        overrides = [word for key in RUNS[norm] for word in (key, norm)] + args.overrides
        folder = args.output / "norms" / norm
        cells = [norm, *(f"{ap:.1f}" for ap in train(args.data, folder, overrides))]
        for ranks in (1, 2):  # Alone, SyncBN is BN; only several ranks show what syncing costs.
            bench = command(
                args.data, folder, [*overrides, "--nproc", ranks, "--steps", 10, "--json"], "bench"
            )
            timing = json.loads(subprocess.run(bench, check=True, capture_output=True).stdout)[
                "step"
            ]
            cells += [f"{batch / timing['images_per_second']:.2f}", f"{timing['peak_mib']:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
