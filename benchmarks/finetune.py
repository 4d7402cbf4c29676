"""AP of the small recipe over several seeds.

Run it twice with other overrides to compare, for instance, ACCELERATE on and off.
"""

import re
from statistics import fmean

from small_recipe import parser_for, train


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--nproc", default="1")
    args = parser.parse_intermixed_args()
    name = re.sub(r"[^\w.]+", "_", " ".join(["finetune", args.nproc, *args.overrides]))[:200]
    results = []
    for seed in args.seeds:
        overrides = ["--nproc", args.nproc, "SEED", seed, *args.overrides]
        result = train(args.data, args.output / name / str(seed), overrides)
        results.append(result)
        print(f"seed {seed}: box AP {result.box_ap:.1f}, mask AP {result.mask_ap:.1f}", flush=True)
    box, mask = fmean(x.box_ap for x in results), fmean(x.mask_ap for x in results)
    print(f"mean: box AP {box:.1f}, mask AP {mask:.1f}")


if __name__ == "__main__":
    main()
