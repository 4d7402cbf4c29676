"""AP, step time and memory of the small recipe under each norm, one run at a time."""

from runs import parser_for, train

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
    print("| Norm | Box AP | Mask AP | Seconds per step | Peak MiB |\n|---|---|---|---|---|")
    for norm in args.norms:
        overrides = [word for key in RUNS[norm] for word in (key, norm)] + args.overrides
        box, mask, seconds, memory = train(args.data, args.output / "norms" / norm, overrides)
        print(f"| {norm} | {box:.1f} | {mask:.1f} | {seconds:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
