//! Hosts on which NCCL waits for a CPU: what that excuses, and what it does not.

use super::network::{check, network, slow, with_pairs};
use super::*;

#[test]
fn a_host_that_is_short_of_cpu_time_is_never_blamed() {
    let busy = |gpu| fault("cpu-wait", gpu, "share = 0.3");
    for (setting, gpus) in [
        ("", &[4, 5][..]),
        ("nccl.environment.NCCL_IB_DISABLE = '1'", &[4]),
    ] {
        for hosts in [3, 6] {
            let report = check(hosts, &format!("{setting}\n{}", busy(4)));
            assert_eq!(report.verdict, Verdict::Inconclusive);
            assert_eq!(finding(&report, "cpu-wait").gpus, gpus);
            assert_says(&report, "cpu-wait", &["node03", "70% of the time"]);
        }
    }
    let everywhere = check(3, &String::from_iter([0, 2, 4].map(busy)));
    assert_finds(
        &everywhere,
        Verdict::Inconclusive,
        &[("cpu-wait", &[0, 1, 2, 3, 4, 5])],
    );
    let mut endpoints = network(&everywhere).endpoints.iter();
    assert!(endpoints.all(|it| it.health == Some(Health::Unknown)));
    let unsearched = h100(
        &format!("hosts = 4\n{}", busy(8)),
        "collective all_reduce -b 4G -e 4G --no-follow-up",
    );
    assert_eq!(unsearched.verdict, Verdict::Inconclusive);
    let collective = h100(
        &format!("hosts = 4\n{}", busy(8)),
        "collective all_reduce -b 4G -e 4G",
    );
    assert_finds(
        &collective,
        Verdict::Inconclusive,
        &[("cpu-wait", &Vec::from_iter(8..16))],
    );
    assert_finds(
        &check(6, &(busy(4) + &slow(&[9], 0.8))),
        Verdict::Degraded,
        &[("slow-nic", &[9]), ("cpu-wait", &[4, 5])],
    );
}

#[test]
fn no_mix_of_busy_hosts_gives_a_fault() {
    let mut random = fastrand::Rng::with_seed(20);
    for _ in 0..seeds().unwrap_or(25) {
        let (hosts, least) = (random.usize(2..10), [0.05, 0.7][random.usize(0..2)]);
        let mut changes = format!(
            "noise = 2\nnccl.environment.NCCL_IB_DISABLE = '{}'\n",
            random.u8(0..2)
        );
        for _ in 0..random.usize(1..=2 * hosts) {
            let share = format!("share = {}", least + (0.95 - least) * random.f64());
            changes += &fault("cpu-wait", 2 * random.usize(0..hosts), &share);
        }
        let report = check(hosts, &changes);
        assert_ne!(
            report.verdict,
            Verdict::Degraded,
            "{hosts} hosts\n{changes}{:#?}",
            report.findings
        );
    }
}

#[test]
fn a_busy_host_hides_no_fault_that_is_worse_than_its_wait() {
    let busy = |gpu| fault("cpu-wait", gpu, "share = 0.85");
    let leaf = "network.hosts_per_leaf = 2\n".to_owned() + &fault("leaf-slow", 0, "share = 0.2");
    for (changes, found) in [
        (fault("nic-silent", 1, ""), ("nic-silent", vec![1])),
        (slow(&[1], 0.05), ("slow-nic", vec![1])),
        (leaf + &busy(2), ("slow-switch", vec![])),
    ] {
        let report = check(6, &(changes + &busy(0)));
        let mut troubles = troubles(&report);
        troubles.retain(|it| it.0 != "cpu-wait");
        assert_eq!(troubles, [found], "{:#?}", report.findings);
    }
}

#[test]
fn a_wait_for_cpus_that_is_short_or_that_all_hosts_have_excuses_no_nic() {
    let report = check(6, &slow(&[4], 0.6));
    for (own, others, code) in [
        (0.15, 0.0, "slow-nic"),
        (0.25, 0.0, "cpu-wait"),
        (0.55, 0.5, "slow-nic"),
        (0.65, 0.5, "cpu-wait"),
    ] {
        let report = with_pairs(report.clone(), |pair| {
            pair.cpu_wait = Some(pair.gpus.map(|gpu| if gpu == 4 { own } else { others }));
        });
        assert_eq!(troubles(&report), [(code, vec![4])], "{own} {others}");
    }
}
