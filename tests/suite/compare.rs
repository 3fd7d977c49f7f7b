//! `linkgauge compare`, on simulated runs and on logs.

mod fleet;

use std::sync::LazyLock;

use linkgauge::report::{Cell, Health, MIB, Origin, Report};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::explain::logs::Table;
use crate::explain::{NCCL, V11};
use crate::support::{Ran, linkgauge, ran, run_on};

/// Host, crowd, pair, fan, latency and memory tests on four GPUs.
fn simulate(fault: &str) -> String {
    let fault = if fault.is_empty() {
        String::new()
    } else {
        format!("[[fault]]\n{}", fault.replace(", ", "\n"))
    };
    run_on(
        &format!("base = 'pcie-4x'\n{fault}"),
        "-t 0 1 10 5 12 32 39 --no-follow-up -j",
    )
    .stdout
}

static HEALTHY: LazyLock<String> = LazyLock::new(|| simulate(""));

fn edited(edit: impl FnOnce(&mut Report)) -> String {
    let mut report = serde_json::from_str(&HEALTHY).unwrap();
    edit(&mut report);
    serde_json::to_string(&report).unwrap()
}

/// The healthy run, with a change to each cell of the tests whose names contain `name`.
fn with_cells(name: &str, edit: impl FnMut(&mut Cell)) -> String {
    edited(|report| {
        let tests = report
            .tests
            .iter_mut()
            .filter(|test| test.name.contains(name));
        tests.flat_map(|test| &mut test.cells).for_each(edit);
    })
}

/// Compares in a folder that holds the results as files named `0`, `1` and so on.
fn compare(results: &[impl AsRef<str>], arguments: &str) -> Ran {
    let folder = TempDir::new().unwrap();
    for (name, result) in results.iter().enumerate() {
        std::fs::write(folder.path().join(name.to_string()), result.as_ref()).unwrap();
    }
    ran(linkgauge(&format!("compare {arguments}")).current_dir(&folder))
}

/// The exit code, and the code and GPUs of each finding.
fn outcome(results: &[impl AsRef<str>], files: &str) -> (i32, Value) {
    let compared = compare(results, &format!("{files} -j"));
    let document: Value =
        serde_json::from_str(&compared.stdout).unwrap_or_else(|_| panic!("{compared:?}"));
    let findings = document["findings"].as_array().unwrap().iter();
    (
        compared.code,
        findings
            .map(|finding| json!([finding["code"], finding["gpus"]]))
            .collect(),
    )
}

fn after(result: &str) -> (i32, Value) {
    outcome(&[&HEALTHY, result], "0 1")
}

#[test]
fn a_narrowed_link_is_one_regression_with_the_link_beside_it() {
    let narrow = simulate("kind = 'pcie-width', gpu = 3, lanes = 8");
    assert_eq!(after(&narrow), (1, json!([["regression", [3]]])));
    let text = compare(&[&HEALTHY, &narrow], "0 1").stdout;
    assert!(
        text.contains("PCIe link of GPU 3: Gen4 x8 instead of Gen4 x16")
            && text.contains("SIMULATED"),
        "{text}"
    );
    assert_eq!(
        outcome(&[&HEALTHY, &narrow], "1 0"),
        (0, json!([["better", [3]]]))
    );
}

#[test]
fn a_cell_that_now_fails_or_is_gone_is_a_regression() {
    let corrupt = simulate("kind = 'corrupt', gpu = 1");
    assert_eq!(after(&corrupt), (1, json!([["failure", [1]]])));
    assert_eq!(
        outcome(&[&corrupt, &corrupt], "0 1"),
        (1, json!([["failure", [1]]]))
    );
    let (code, findings) = after(&simulate("kind = 'no-peer-access', gpu = 2"));
    assert_eq!((code, &findings[0]), (1, &json!(["peer-access-lost", [2]])));
    let fewer = V11.split("Running").next().unwrap().replace("Device 3", "")
        + "memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)\n0 1 2\n0 55.00 55.00 55.00\n";
    assert_eq!(
        outcome(&[V11, &fewer], "0 1"),
        (1, json!([["gpus-missing", []]]))
    );
}

#[test]
fn a_change_counts_only_beyond_the_floor_and_the_noise() {
    let lower = |by: f64, spread| {
        with_cells("host_to_device", |cell| {
            (cell.value, cell.spread) = (cell.value * (1.0 - by), spread)
        })
    };
    assert_eq!(after(&lower(0.04, None)), (0, json!([])));
    assert_eq!(
        after(&lower(0.07, None)),
        (1, json!([["regression", [0, 1, 2, 3]]]))
    );
    assert_eq!(after(&lower(0.07, Some(0.1))), (0, json!([])));
    assert_eq!(after(&lower(0.3, Some(0.5))).0, 3);
    assert_eq!(
        outcome(&[&HEALTHY, &lower(0.04, None)], "0 1 --tolerance 2").0,
        1
    );
    assert_eq!(after(&with_cells("latency", |cell| cell.value *= 1.5)).0, 1);
    assert_eq!(after(&with_cells("latency", |cell| cell.value /= 1.5)).0, 0);
    let busy = with_cells("local", |cell| {
        (cell.value, cell.health) = (cell.value / 2.0, Some(Health::Inconclusive))
    });
    assert_eq!(after(&busy).0, 3);
}

#[test]
fn a_network_that_is_slower_on_busy_hosts_is_no_regression() {
    for command in ["check -j", "collective all_reduce -b 4G -e 4G -j"] {
        let run = |faults: &str| {
            run_on(&format!("base = 'hgx-h100'\nhosts = 2\n{faults}"), command).stdout
        };
        let healthy = run("");
        for (kind, share, code) in [
            ("cpu-wait", 0.3, 3),
            ("cpu-wait", 0.7, 3),
            ("nic-slow", 0.3, 1),
        ] {
            let worse = run(&format!(
                "fault = [{{ kind = '{kind}', gpu = 8, share = {share} }}]"
            ));
            assert_eq!(
                outcome(&[&healthy, &worse], "0 1").0,
                code,
                "{command}: {kind} {share}"
            );
        }
    }
}

#[test]
fn slow_pairs_are_traced_to_a_link_a_gpu_or_all() {
    for (is_slow, gpus) in [
        (
            (|row, column| row + column == 1) as fn(usize, usize) -> bool,
            json!([0, 1]),
        ),
        (|row, column| row == 2 || column == 2, json!([2])),
        (|_, _| true, json!([0, 1, 2, 3])),
    ] {
        let slow = with_cells("device_to_device", |cell| {
            cell.value *= if is_slow(cell.row, cell.column) {
                0.5
            } else {
                1.0
            }
        });
        assert_eq!(after(&slow), (1, json!([["regression", gpus]])));
    }
}

#[test]
fn unlike_results_are_never_mixed_silently() {
    let measured = edited(|report| (report.simulated, report.origin) = (false, Origin::Measured));
    let other_model = edited(|report| report.inventory.gpus[0].name = "NVIDIA L4".into());
    for (unlike, word) in [(&measured, "simulated"), (&other_model, "NVIDIA L4")] {
        let refused = compare(&[&HEALTHY, unlike], "0 1");
        assert!(
            refused.code == 2 && refused.stderr.contains(word),
            "{refused:?}"
        );
    }
    let smaller = compare(
        &[&HEALTHY, &with_cells("", |cell| cell.size = Some(64 * MIB))],
        "0 1",
    );
    assert!(
        smaller.code == 3 && smaller.stdout.contains("same size"),
        "{smaller:?}"
    );
    let fewer = edited(|report| report.tests.truncate(6));
    let missing = (0, json!([["tests-missing", []]]));
    assert_eq!(after(&fewer), missing);
    assert_eq!(
        outcome(&[&HEALTHY, &HEALTHY, &HEALTHY, &fewer], "."),
        missing
    );
    let fleet = compare(&[&HEALTHY, &HEALTHY, &HEALTHY, &measured], ".");
    assert!(
        fleet.code == 0 && fleet.stdout.contains("Not compared"),
        "{fleet:?}"
    );
}

#[test]
fn logs_are_compared_as_linkgauge_counts() {
    let log = |version, value| {
        format!(
            "nvbandwidth Version: {version}\nmemcpy CE local GPU(column) bandwidth (GB/s)\n0\n0 {value}\n"
        )
    };
    assert_eq!(
        outcome(
            &[log("v0.11.0", "3000.00"), log("v0.10.0", "1500.00")],
            "0 1"
        ),
        (0, json!([]))
    );
    let slower = V11
        .replace("55.02", "27.00")
        .replace("570.86.15", "580.65.06");
    let text = compare(&[V11, &slower], "0 1");
    assert!(
        text.code == 1
            && text
                .stdout
                .contains("driver: 580.65.06 instead of 570.86.15"),
        "{text:?}"
    );
    let ending = |shares: &[[f64; 2]]| Table::new(&["a"], 8, 470.0).ending(shares).text();
    assert_eq!(
        outcome(&[ending(&[]), ending(&[[0.8; 2]])], "0 1"),
        (1, json!([["regression", []]]))
    );
    assert_eq!(
        outcome(&[ending(&[]), ending(&[[0.8, 1.0]])], "0 1"),
        (0, json!([]))
    );
}

#[test]
fn two_files_of_several_results_are_paired_by_host_and_program() {
    let on = |hosts: &[&str]| String::from_iter(hosts.iter().map(|it| V11.replace("node01", it)));
    let before = on(&["a", "b", "c"]) + NCCL;
    // As one fleet, these would lie within 5% of their median.
    let slower = (on(&["c", "b", "a"]) + NCCL).replace("55.02", "51.00");
    let regression = json!(["regression", [1]]);
    assert_eq!(
        outcome(&[&before, &slower], "0 1"),
        (1, json!(vec![regression; 3]))
    );
    assert!(
        compare(&[&before, &slower], "0 1")
            .stdout
            .contains("regression 1 #3 (a)")
    );
    let fewer = on(&["b", "a", "d"]) + NCCL;
    assert_eq!(
        outcome(&[&before, &fewer], "0 1"),
        (3, json!([["incomplete", []]]))
    );
    let racks = compare(&[on(&["a", "b"]), on(&["c", "d"])], "0 1");
    assert!(
        racks.code == 0 && racks.stdout.contains("one fleet"),
        "{racks:?}"
    );
}

#[test]
fn a_fleet_names_its_odd_nodes_and_no_others() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut fleet: Vec<String> = (0..12)
        .map(|_| with_cells("", |cell| cell.value *= 0.98 + 0.04 * rng.f64()))
        .collect();
    assert_eq!(outcome(&fleet, "."), (0, json!([])));
    fleet[4] = simulate("kind = 'pcie-generation', gpu = 1, generation = 2");
    fleet[7] = with_cells("local", |cell| {
        cell.value *= if cell.column == 2 { 0.8 } else { 1.0 }
    });
    fleet[9].truncate(500);
    assert_eq!(
        outcome(&fleet, "."),
        (
            1,
            json!([["outlier", [1]], ["outlier", [2]], ["unreadable", []]])
        )
    );
    let text = compare(&fleet, ".").stdout;
    assert!(
        text.contains("outlier ./4") && text.contains("Gen2 x16 instead of Gen4 x16"),
        "{text}"
    );
    assert_eq!(compare(&fleet[..2], ".").code, 2);
}

#[test]
fn every_format_is_labelled_and_keeps_names_as_text() {
    let mut odd: Report =
        serde_json::from_str(&with_cells("local", |cell| cell.value /= 2.0)).unwrap();
    odd.inventory.hosts[0].name = "<b>\"\\".into();
    let fleet = [&HEALTHY, &HEALTHY, &serde_json::to_string(&odd).unwrap()];
    for (format, name) in [
        ("csv", r#""2 (<b>""\)""#),
        ("prometheus", r#"result="2 (<b>\"\\)""#),
        ("html", "2 (&lt;b&gt;"),
        ("json", r#""2 (<b>\"\\)""#),
    ] {
        let output = compare(&fleet, &format!("0 1 2 -F {format}"));
        assert!(
            output.code == 1 && output.stdout.contains(name) && output.stdout.contains("simulated"),
            "{output:?}"
        );
    }
    let alike = compare(&fleet, "0 1 -F csv").stdout;
    assert_eq!(alike.lines().nth(1), Some("simulated,healthy,,,,,,,,,,,,"));
}
