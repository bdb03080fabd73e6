"""The figures of five studies on the bench that raybench replaces, and reports in its format made of them."""

import json
from typing import NamedTuple

import numpy as np


class Study(NamedTuple):
    track: str
    baseline: list
    idea: list
    means: tuple
    stds: tuple
    delta: float
    wins: int
    p: float
    mde: tuple | None
    knobs: tuple
    best: tuple
    tuning: dict


# fmt: off
STUDIES = {
    "growth": Study(
        track="tabular",
        baseline=[
            30.394702911376953, 28.972471237182617, 29.916112899780273, 26.810394287109375,
            26.815431594848633, 29.298002243041992, 28.121261596679688, 30.762428283691406,
        ],
        idea=[
            11.683619176193499, 9.853418210303506, 7.31778257890574, 11.337166876158854,
            15.520224031038978, 9.602069690464807, 18.553836576898437, 7.629271994815914,
        ],
        means=(28.886350631713867, 11.437173641847467),
        stds=(1.4237160762344352, 3.618257764944043),
        delta=-17.449176989866398,
        wins=8,
        p=0.0081,
        mde=None,
        knobs=("lr",),
        best=(0.01,),
        tuning={(0.001,): 195.31120491027832, (0.003,): 68.96355104446411, (0.01,): 28.886350631713867},
    ),
    "whitening": Study(
        track="manufactured_heat_pde",
        baseline=[
            0.0814196839928627, 0.06942547112703323, 0.07098476588726044, 0.08333057165145874,
            0.08016344159841537, 0.07751242816448212, 0.07957721501588821, 0.0715540423989296,
        ],
        idea=[
            0.578508198261261, 0.3508344888687134, 0.255611389875412, 1.909717082977295,
            6.161492347717285, 1.6155825853347778, 0.1288621723651886, 0.08450526744127274,
        ],
        means=(0.0767459524795413, 1.3856391916051507),
        stds=(0.004990245344286674, 1.9172893293623836),
        delta=1.3088932391256094,
        wins=0,
        p=0.0081,
        mde=(1.7118928334633723, 2230.5968955427625),
        knobs=("lr", "ridge"),
        best=(0.003, 0.0),
        tuning={
            (0.001, 0.0): 0.08385927602648735, (0.003, 0.0): 0.07629012316465378,
            (0.01, 0.0): 0.07660810463130474, (0.003, 0.001): 0.0762928407639265,
        },
    ),
    "damping": Study(
        track="tabular",
        baseline=[
            9.891983985900879, 10.596479415893555, 8.670082092285156, 9.021218299865723,
            7.615931034088135, 10.587333679199219, 9.936084747314453, 10.819509506225586,
        ],
        idea=[
            10.186660766601562, 11.613065719604492, 8.699080467224121, 9.08471965789795,
            7.6164374351501465, 10.533278465270996, 10.165548324584961, 11.37583065032959,
        ],
        means=(9.642327845096588, 9.909327685832977),
        stds=(1.047326484601666, 1.2741297958180666),
        delta=0.26699984073638916,
        wins=1,
        p=0.04035,
        mde=(0.30311716666322375, 3.143609837093103),
        knobs=("lr", "wd"),
        best=(0.006, 0.001),
        tuning={
            (0.001, 0.0): 17.79831099510193, (0.001, 0.0001): 17.804412841796875,
            (0.001, 0.001): 17.81385827064514, (0.003, 0.0): 13.153547525405884,
            (0.003, 0.0001): 13.136067628860474, (0.003, 0.001): 13.114951848983765,
            (0.006, 0.0): 9.905518293380737, (0.006, 0.0001): 9.729963302612305,
            (0.006, 0.001): 9.544940948486328,
        },
    ),
    "lyapunov": Study(
        track="dynamics",
        baseline=[
            0.0013847877271473408, 0.0011940097901970148, 0.0015944147016853094, 0.0013638590462505817,
            0.0008487981976941228, 0.000910585920792073, 0.001885351026430726, 0.0033404359128326178,
        ],
        idea=[
            0.0010921545326709747, 0.0012567200465127826, 0.0015678050694987178, 0.0012287304271012545,
            0.0008476584334857762, 0.0009015121031552553, 0.0018893856322392821, 0.0034316659439355135,
        ],
        means=(0.0015652802903787233, 0.0015269540235749446),
        stds=(0.0007422459790989128, 0.000787764827387549),
        delta=-3.832626680377871e-05,
        wins=5,
        p=0.46705,
        mde=(0.00010250800277371827, 6.548859230120136),
        knobs=("lr",),
        best=(0.01,),
        tuning={
            (0.001,): 0.015694387606345117, (0.003,): 0.0023102034465409815,
            (0.01,): 0.0013842678163200617,
        },
    ),
    "schur": Study(
        track="tabular",
        baseline=[
            5.252819061279297, 6.84149169921875, 5.513339042663574, 5.129052639007568,
            6.107614517211914, 6.495948314666748, 6.7050628662109375, 6.58152961730957,
        ],
        idea=[
            5.679222583770752, 6.877334117889404, 5.647143363952637, 6.208988666534424,
            6.021716594696045, 6.866507053375244, 6.70987606048584, 7.163223743438721,
        ],
        means=(6.078357219696045, 6.396751523017883),
        stds=(0.6427959389730813, 0.5465600136268931),
        delta=0.3183943033218384,
        wins=1,
        p=0.03725,
        mde=(0.32219506919545965, 5.300693222692354),
        knobs=("lr", "weight_decay"),
        best=(0.006, 0.0001),
        tuning={
            (0.001, 0.0): 9.648519039154053, (0.001, 0.0001): 9.278189897537231,
            (0.003, 0.0): 6.7801748514175415, (0.003, 0.0001): 6.735160827636719,
            (0.006, 0.0): 6.557140588760376, (0.006, 0.0001): 6.396751523017883,
        },
    ),
}
# fmt: on

_VERDICTS = {
    "helps": "idea better (significant)",
    "harms": "idea worse (significant)",
    "inconclusive": "no significant win",
}


def _signature(name, study):
    """Each study kept different keys in different places."""
    final = {"mean": study.means[1], "std": study.stds[1], "per_seed": list(study.idea), "n": 8}
    return {
        "growth": {"observed_per_seed": list(study.idea), "confirmed": True},
        "whitening": {
            "mechanism_signature": {"identity_error": 3.7e-14, "confirmed": True},
            "idea_sweep": [
                {"cfg": {"lr": 0.001}, "result": {"mean": 150.65}},
                {"cfg": {"lr": 0.003}, "result": {"mean": 8.1456}},
                {"cfg": {"lr": 0.01}, "result": final},
            ],
        },
        "damping": {"selected_idea_cfg": {"lr": 0.006, "eps0": 0.01}, "signature": {"confirmed": False}},
        "lyapunov": {"measurements": {"idea_cfg": {"lr": 0.01}, "ratio": 1.83}, "confirmed": False},
        "schur": {"shrink": {"predicted": 1.604, "observed": 0.588}, "confirmed": False},
    }[name]


def v1_report(name):
    study = STUDIES[name]
    verdict = "inconclusive" if study.p > 0.05 else "helps" if study.delta < 0 else "harms"
    baseline, idea = (
        {"mean": mean, "std": std, "per_seed": list(scores), "n": 8}
        for mean, std, scores in zip(study.means, study.stds, (study.baseline, study.idea), strict=True)
    )
    sweep = [{"cfg": dict(zip(study.knobs, cfg, strict=True)), "mean": m} for cfg, m in study.tuning.items()]
    return {
        "worked": False,
        "confidence": 9,
        "verdict": (
            f"Test MSE: {study.means[1]:.5f} versus {study.means[0]:.5f}, so delta {study.delta:+.5f} at "
            f"p={study.p}. The probe gave 1.604 versus 0.588."
        ),
        "metrics": {
            "baseline": f"lr=0.01; mean={study.means[0]:.7f}, std={study.stds[0]:.7f}",
            "idea": f"MSE {study.means[1]:.6f} ± {study.stds[1]:.6f}; idea_wins={study.wins}/8; "
            f"per-seed=[{','.join(f'{score:.8f}' for score in study.idea)}]",
            "permutation_p_value": study.p,
        },
        "bench_report": {
            "bench_version": 1,
            "track": study.track,
            "model": "mlp_tiny",
            "metric_direction": "lower is better",
            "n_seeds": 8,
            "baseline": {
                "best_cfg": dict(zip(study.knobs, study.best, strict=True)),
                "sweep": sweep,
                "full": baseline,
            },
            "idea": idea,
            "comparison": {
                "delta_mean": study.delta,
                "idea_wins": study.wins,
                "n_pairs": 8,
                "per_seed_diffs": np.subtract(study.idea, study.baseline).tolist(),
                "p_value": study.p,
                **(dict(zip(("mde", "mde_rel_pct"), study.mde, strict=True)) if study.mde else {}),
                "verdict": _VERDICTS[verdict],
                "system_worked": verdict == "helps",
            },
            "mechanism_signature": _signature(name, study),
        },
        "how_to_run": "python3 study.py",
        "files": ["study.py"],
        "limitations": "One track.",
        "system_verdict": "worked" if verdict == "helps" else "failed",
        "practical_verdict": verdict,
        "mechanism_ok": int(name == "growth"),
        "system_judged": True,
    }


def saved(report, path, encoding="utf-8"):
    path.write_text(f"# Отчёт {{черновик}}\n\n{json.dumps(report, indent=2)}\n\nКонец.", encoding=encoding)
    return path
