//! Verdicts on simulated machines: injected faults are found, and healthy machines are left alone.

mod borderline;
mod cpu_wait;
mod field_cases;
mod gate;
mod hosts;
mod joining;
mod logs;
mod network;
mod nic_roles;
mod products;
mod rules;
mod switches;

use linkgauge::judge;
use linkgauge::report::{Change, Finding, Health, KneeKind, MIB, Report, Severity, Verdict};

use crate::support::{Ran, cell_at, run_on, test_named};

/// Each built-in machine, its GPUs, and the kinds of fault that it cannot have.
const MACHINES: [(&str, usize, &[&str]); 5] = [
    ("hgx-h100", 8, &[]),
    ("hgx-a100", 8, &[]),
    ("pcie-4x", 4, &["nvlink-down"]),
    (
        "gh200",
        1,
        &[
            "pcie-width",
            "pcie-generation",
            "nvlink-down",
            "remote-numa",
            "no-peer-access",
        ],
    ),
    ("gb200-nvl72", 72, &["pcie-width", "pcie-generation"]),
];

const KINDS: [(&str, &str, Verdict); 10] = [
    ("pcie-width", "lanes = 8", Verdict::Degraded),
    ("pcie-generation", "generation = 3", Verdict::Degraded),
    ("nvlink-down", "links = 1", Verdict::Degraded),
    ("remote-numa", "", Verdict::Inconclusive),
    ("busy", "", Verdict::Inconclusive),
    ("throttle", "", Verdict::Degraded),
    ("no-peer-access", "", Verdict::Degraded),
    ("corrupt", "", Verdict::Failed),
    ("hang", "", Verdict::Failed),
    ("lost", "", Verdict::Failed),
];

/// `LINKGAUGE_SEEDS=200` runs every seed and every GPU; by default a share keeps the suite quick.
fn seeds() -> Option<usize> {
    std::env::var("LINKGAUGE_SEEDS")
        .ok()
        .map(|it| it.parse().unwrap())
}

/// The machine, cut down to two hosts where the full count is not asked for.
fn base(machine: &str, gpus: usize) -> (String, usize) {
    match gpus {
        9.. if seeds().is_none() => (format!("base = '{machine}'\nhosts = 2\n"), 8),
        _ => (format!("base = '{machine}'\n"), gpus),
    }
}

fn fault(kind: &str, gpu: usize, keys: &str) -> String {
    format!("[[fault]]\nkind = '{kind}'\ngpu = {gpu}\n{keys}\n")
}

/// The run's report, which must stand being judged again, and agree with the exit code.
fn settled(ran: &Ran) -> Report {
    let report = ran.report();
    assert_eq!(ran.code, i32::from(report.verdict.exit_code()));
    let mut again = report.clone();
    judge::judge(&mut again);
    assert_eq!(again, report);
    report
}

fn report(machine: &str, arguments: &str) -> Report {
    settled(&run_on(machine, &format!("{arguments} -F json")))
}

fn h100(changes: &str, arguments: &str) -> Report {
    report(&format!("base = 'hgx-h100'\n{changes}"), arguments)
}

/// The codes and GPUs of the faults and warnings.
fn troubles(report: &Report) -> Vec<(&str, Vec<usize>)> {
    let troubles = report
        .findings
        .iter()
        .filter(|it| it.severity > Severity::Info);
    troubles
        .map(|it| (it.code.as_str(), it.gpus.clone()))
        .collect()
}

#[track_caller]
fn assert_finds(report: &Report, verdict: Verdict, expected: &[(&str, &[usize])]) {
    let expected: Vec<_> = expected
        .iter()
        .map(|&(code, gpus)| (code, gpus.to_vec()))
        .collect();
    assert_eq!(
        (report.verdict, troubles(report)),
        (verdict, expected),
        "{:#?}",
        report.findings
    );
}

#[track_caller]
fn assert_healthy(report: &Report) {
    assert_finds(report, Verdict::Healthy, &[]);
}

#[track_caller]
fn finding<'a>(report: &'a Report, code: &str) -> &'a Finding {
    let found = report.findings.iter().find(|it| it.code == code);
    found.unwrap_or_else(|| panic!("no {code} in {:#?}", report.findings))
}

#[track_caller]
fn assert_says(report: &Report, code: &str, phrases: &[&str]) {
    let it = finding(report, code);
    let text = format!("{}\n{}\n{}", it.summary, it.evidence.join("\n"), it.next);
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

#[test]
fn check_pins_every_kind_of_fault_on_its_gpu() {
    for (machine, gpus, impossible) in MACHINES {
        let (base, gpus) = base(machine, gpus);
        let possible = KINDS.iter().filter(|(kind, ..)| !impossible.contains(kind));
        for (turn, &(kind, keys, verdict)) in possible.enumerate() {
            let places = match seeds() {
                None => vec![turn * 3 % gpus],
                Some(_) if gpus > 8 => vec![0, 37, 71],
                Some(_) => (0..gpus).collect(),
            };
            for gpu in places {
                let report = report(&(base.clone() + &fault(kind, gpu, keys)), "check");
                assert_finds(&report, verdict, &[(kind, &[gpu])]);
            }
        }
    }
}

#[test]
fn two_faults_at_once_are_both_found() {
    for (first, &(one, one_keys, _)) in KINDS.iter().enumerate() {
        let partners = KINDS
            .iter()
            .cycle()
            .skip(first + usize::from(seeds().is_none()) * 3);
        for &(other, other_keys, _) in partners.take(seeds().map_or(1, |_| KINDS.len())) {
            let report = h100(
                &(fault(one, 2, one_keys) + &fault(other, 5, other_keys)),
                "check",
            );
            let (mut found, mut expected) = (troubles(&report), [(one, vec![2]), (other, vec![5])]);
            found.sort();
            expected.sort();
            assert_eq!(found, expected);
        }
    }
}

#[test]
fn healthy_machines_have_no_fault_whatever_the_noise() {
    for (machine, gpus, _) in MACHINES {
        let (base, _) = base(machine, gpus);
        for seed in 0..seeds().unwrap_or(4) {
            let noise = 1 + seed % 2;
            assert_healthy(&report(
                &format!("{base}seed = {seed}\nnoise = {noise}"),
                "check",
            ));
        }
    }
}

#[test]
fn every_test_is_healthy_on_a_healthy_machine() {
    for machine in [
        "base = 'hgx-h100'\ngpus = 4",
        "base = 'hgx-a100'\ngpus = 4",
        "base = 'pcie-4x'",
        "base = 'gh200'",
    ] {
        let report = report(machine, "");
        assert_healthy(&report);
        let mut cells = report.tests.iter().flat_map(|test| &test.cells);
        assert!(cells.all(|cell| cell.health == Some(Health::Healthy)));
    }
}

#[test]
fn a_vm_that_sees_no_bridges_or_nvlinks_is_healthy_until_a_gpu_stands_out() {
    let vm = "host.virtual_machine = true\npcie.replays = 40\n";
    let report = h100(vm, "check");
    assert_healthy(&report);
    assert!(report.notes.iter().any(|note| note.contains("18 NVLinks")));
    let narrow = h100(
        &(vm.to_owned() + &fault("pcie-width", 1, "lanes = 8")),
        "check",
    );
    assert_finds(&narrow, Verdict::Degraded, &[("pcie-width", &[1])]);
    let down = h100(
        &(vm.to_owned() + &fault("nvlink-down", 6, "links = 4")),
        "check",
    );
    assert_finds(&down, Verdict::Degraded, &[("slow-peer-link", &[6])]);
}

#[test]
fn a_slice_of_a_board_whose_peers_talk_over_pcie_gets_no_verdict() {
    let report = h100(
        "gpus = 2\nhost.virtual_machine = true\nnvlink.links = 0",
        "check",
    );
    assert_finds(&report, Verdict::Inconclusive, &[("no-nvlink", &[0, 1])]);
}

#[test]
fn a_slow_tier_of_pcie_peers_has_no_culprit() {
    let report = report("base = 'pcie-4x'\npcie.across_sockets_share = 0.3", "check");
    assert_finds(
        &report,
        Verdict::Healthy,
        &[("slow-peer-link", &[0, 1, 2, 3])],
    );
    assert_says(&report, "slow-peer-link", &["between NUMA nodes"]);
}

#[test]
fn peer_access_may_end_at_the_socket_but_not_at_one_pair() {
    let pcie = |changes: &str| report(&format!("base = 'pcie-4x'\n{changes}"), "check");
    assert_healthy(&pcie("peers = [[1], [0], [3], [2]]"));
    assert_healthy(&pcie("peers = [[], [], [], []]"));
    let one_pair = pcie(&fault("no-peer-access", 0, "peer = 2"));
    assert_finds(&one_pair, Verdict::Degraded, &[("no-peer-access", &[0, 2])]);
}

#[test]
fn faults_on_the_same_gpu_are_told_apart() {
    let faults = fault("pcie-width", 0, "lanes = 8") + &fault("nvlink-down", 0, "links = 9");
    let report = h100(
        &(faults + &fault("throttle", 0, "") + &fault("remote-numa", 0, "")),
        "check",
    );
    let mut found = troubles(&report);
    found.sort();
    assert_eq!(
        found,
        ["nvlink-down", "pcie-width", "remote-numa", "throttle"].map(|code| (code, vec![0]))
    );
}

#[test]
fn older_hosts_mixed_models_and_restricted_modes_are_not_at_fault() {
    for changes in [
        "pcie.slot_generation = 3",
        "pcie.uplink_generation = 4",
        "[[override]]\ngpus = [2, 5]\nlike = 'hgx-a100'",
        "gpu.mig = true\nmemory.copy = { ce = 0.13, sm = 0.13, tma = 0.13 }",
        "gpus = 4\nnvlink.direct_group = 4\nnvlink.multicast = false",
    ] {
        assert_healthy(&h100(changes, "check"));
    }
    let capped = fault("throttle", 0, "reason = 'power-cap'\nshare = 0.95");
    assert_healthy(&h100(&capped, "check"));
}

#[test]
fn one_root_cause_gives_one_finding() {
    let cases: [(&str, &str, &str, &[usize]); 5] = [
        ("slow", "", "slow-memory", &[3]),
        ("slow", "path = 'host'", "slow-host-link", &[3]),
        (
            "slow",
            "path = 'peer'\nshare = 0.85",
            "slow-peer-link",
            &[3],
        ),
        ("slow", "path = 'peer'\npeer = 6", "slow-peer-link", &[3, 6]),
        ("pcie-width", "lanes = 4\nhop = 1", "pcie-width", &[2, 3]),
    ];
    for (kind, keys, code, gpus) in cases {
        let machine = format!("base = 'hgx-a100'\n{}", fault(kind, 3, keys));
        assert_finds(
            &report(&machine, "check"),
            Verdict::Degraded,
            &[(code, gpus)],
        );
    }
    let every_test = h100(
        &format!("gpus = 4\n{}", fault("pcie-width", 3, "lanes = 8")),
        "",
    );
    assert_finds(&every_test, Verdict::Degraded, &[("pcie-width", &[3])]);
}

#[test]
fn findings_name_the_host_and_quote_the_first_wrong_byte() {
    let machine = format!(
        "base = 'gb200-nvl72'\nhosts = 2\n{}",
        fault("corrupt", 6, "offset = 4096")
    );
    let report = report(&machine, "check");
    let name = report.inventory.gpu_in_words(6);
    assert!(name.contains("device 2"));
    assert_says(
        &report,
        "corrupt",
        &[&name, "device_local_copy_sm", "offset 4096"],
    );
}

#[test]
fn a_low_cell_is_measured_again_alone_and_only_one_gets_experiments() {
    let report = h100(&fault("slow", 3, "path = 'peer'"), "check");
    let (repeats, others): (Vec<_>, Vec<_>) =
        (report.experiments.iter()).partition(|it| it.change == Change::Repeat);
    assert_eq!((repeats.len(), others.len()), (28, 3));
    let cells = report.tests.iter().flat_map(|test| &test.cells);
    let low: Vec<_> = cells
        .filter(|cell| cell.health == Some(Health::Low))
        .collect();
    assert!(low.len() == 28 && low.iter().all(|cell| !cell.concurrent));
    assert_says(&report, "slow-peer-link", &["read_sm gives", "at 2 GiB"]);
    assert_eq!(judge::follow_ups(&report), []);
    let plain = h100(
        &fault("slow", 3, "path = 'host'"),
        "-t 0 --no-follow-up --one-at-a-time",
    );
    assert_finds(&plain, Verdict::Degraded, &[("slow-host-link", &[3])]);
    assert_eq!(plain.experiments, []);
}

#[test]
fn a_busy_gpu_has_inconclusive_cells_and_hides_no_other_fault() {
    let report = h100(
        &(fault("busy", 1, "") + &fault("slow", 4, "path = 'host'")),
        "-t 0",
    );
    assert_finds(
        &report,
        Verdict::Degraded,
        &[("slow-host-link", &[4]), ("busy", &[1])],
    );
    let health = |gpu| cell_at(&report.tests[0], 0, gpu).unwrap().health.unwrap();
    assert_eq!(
        [0, 1, 4].map(health),
        [Health::Healthy, Health::Inconclusive, Health::Low]
    );
}

#[test]
fn small_buffers_are_labelled_and_never_low() {
    let report = h100(
        "gpus = 2",
        "-t device_local_copy host_to_device_memcpy_ce -b 16",
    );
    assert_healthy(&report);
    let copy = test_named(&report, "device_local_copy");
    assert!(
        copy.cells
            .iter()
            .all(|cell| cell.health == Some(Health::Cache))
    );
    assert_says(&report, "cache", &["16 MiB", "50 MiB"]);
    assert_healthy(&h100("gpus = 2", "-b 1"));
}

#[test]
fn declarations_replace_the_built_in_expectations() {
    let check = |changes: &str, flags: &str| {
        h100(&format!("gpus = 2\n{changes}"), &format!("check {flags}"))
    };
    for (changes, flags, code) in [
        (
            "pcie.slot_lanes = 8",
            "--expect-pcie-lanes 16",
            "pcie-width",
        ),
        (
            "pcie.slot_generation = 4",
            "--expect-pcie-generation 5",
            "pcie-generation",
        ),
        (
            "gpu.name = 'New'\nnvlink.links = 12",
            "--expect-nvlinks 18",
            "nvlink-down",
        ),
        ("", "--expect-host-rate 57", "slow-host-link"),
        ("", "--expect-peer-rate 420", "slow-peer-link"),
        ("", "--expect-memory-rate 3300", "slow-memory"),
    ] {
        assert_healthy(&check(changes, ""));
        assert_finds(
            &check(changes, flags),
            Verdict::Degraded,
            &[(code, &[0, 1])],
        );
    }
    assert_healthy(&check(
        &fault("pcie-width", 1, "lanes = 8"),
        "--expect-pcie-lanes 8",
    ));
    let hidden = check("host.virtual_machine = true", "--expect-nvlinks 18");
    assert_finds(
        &hidden,
        Verdict::Inconclusive,
        &[("expectation-unchecked", &[0, 1])],
    );
}

#[test]
fn a_long_check_reports_what_changes() {
    let endure = |fault: &str| h100(&format!("gpus = 2\n{fault}"), "check --duration 6s");
    assert_healthy(&endure(""));
    let hot = endure(&fault("throttle", 1, "after_seconds = 3"));
    assert_finds(&hot, Verdict::Degraded, &[("throttle", &[1])]);
    let fading = endure(&fault("slow", 1, "path = 'host'\nafter_seconds = 3"));
    assert_finds(&fading, Verdict::Degraded, &[("drift", &[1])]);
    let noisy = endure(&fault("nvlink-errors", 0, "per_second = 20"));
    assert_finds(&noisy, Verdict::Healthy, &[("link-errors", &[0])]);
}

#[test]
fn sweeps_name_their_knees() {
    let knees = |test: &str| {
        let report = h100(
            "gpus = 1\nhost.sockets = 1",
            &format!("sweep --to 1G -t {test}"),
        );
        assert_healthy(&report);
        report.tests[0].knees.clone()
    };
    let kinds = |test| Vec::from_iter(knees(test).iter().map(|knee| knee.kind));
    assert_eq!(kinds("host_to_device_memcpy_ce"), [KneeKind::Plateau]);
    assert_eq!(kinds("device_local_copy_sm").last(), Some(&KneeKind::L2));
    let [l1, l2] = knees("device_local_latency_sm")[..] else {
        panic!("not two knees");
    };
    assert_eq!((l1.kind, l2.kind), (KneeKind::L1, KneeKind::L2));
    assert!((l2.before.size..=l2.after.size).contains(&(50 * MIB)));
}
