//! The search for slow NICs: what it blames, and what it leaves alone.

use linkgauge::report::{AbsentRank, Code, Confidence, Host, Network, NetworkPair};

use super::*;

/// Two GPUs and NICs in each host keep many hosts quick.
fn cluster(hosts: usize, changes: &str) -> String {
    let board = "nvlink = { direct_group = 2, multicast = false, fabric = 'none' }";
    format!("base = 'hgx-h100'\nhosts = {hosts}\ngpus = 2\n{board}\nnetwork.nics = 2\n{changes}\n")
}

pub(super) fn check(hosts: usize, changes: &str) -> Report {
    report(&cluster(hosts, changes), "check")
}

pub(super) fn slow(gpus: &[usize], share: f64) -> String {
    String::from_iter(
        gpus.iter()
            .map(|&gpu| fault("nic-slow", gpu, &format!("share = {share}"))),
    )
}

pub(super) fn network(report: &Report) -> &Network {
    report.network.as_ref().unwrap()
}

fn rounds(report: &Report) -> usize {
    network(report).pairs.last().unwrap().round
}

/// Judges the report again after a change to its pairs.
pub(super) fn with_pairs(mut report: Report, change: impl FnMut(&mut NetworkPair)) -> Report {
    report
        .network
        .as_mut()
        .unwrap()
        .pairs
        .iter_mut()
        .for_each(change);
    judge::judge(&mut report);
    report
}

#[test]
fn healthy_clusters_of_any_size_have_every_nic_loaded_in_three_rounds_at_most() {
    for seed in 0..seeds().unwrap_or(12) {
        let report = check(2 + seed % 23, &format!("seed = {seed}\nnoise = 3"));
        assert_healthy(&report);
        let ends = &network(&report).endpoints;
        assert_eq!(ends.len(), report.inventory.gpus.len());
        assert!(
            ends.iter()
                .all(|it| it.health == Some(Health::Healthy)
                    && it.connection.gpudirect == Some(true))
        );
        assert!(rounds(&report) <= 3);
    }
}

#[test]
fn exactly_the_slow_nics_are_blamed_wherever_they_are() {
    let mut random = fastrand::Rng::with_seed(15);
    for _ in 0..seeds().unwrap_or(25) {
        let hosts = random.usize(2..14);
        // One in a host, and in at most half of the hosts.
        let count = random.usize(1..=hosts / 2);
        let mut gpus = random.choose_multiple(0..hosts, count);
        gpus.iter_mut()
            .for_each(|it| *it = 2 * *it + random.usize(0..2));
        gpus.sort_unstable();
        let faults = String::from_iter(
            gpus.iter()
                .map(|&gpu| slow(&[gpu], [0.1, 0.5, 0.8][random.usize(0..3)])),
        );
        let report = check(hosts, &format!("noise = 2\n{faults}"));
        let expected = Vec::from_iter(gpus.iter().map(|&gpu| ("slow-nic", vec![gpu])));
        assert_eq!(
            troubles(&report),
            expected,
            "{hosts} hosts\n{faults}{:#?}",
            report.findings
        );
    }
}

#[test]
fn a_nic_that_is_a_little_slower_is_healthy() {
    assert_healthy(&check(5, &slow(&[4], 0.92)));
}

#[test]
fn the_finding_names_the_nic_its_partners_its_link_and_its_errors() {
    let report = check(
        10,
        &(slow(&[7], 0.8) + &fault("nic-errors", 7, "per_second = 50")),
    );
    assert_finds(&report, Verdict::Degraded, &[("slow-nic", &[7])]);
    let summary = "node04, mlx5_1 (GPU 1): 38.4 of 48.0 GB/s with 3 different partners; link at 400 Gb/s; error counters grow.";
    assert_says(&report, "slow-nic", &[summary, "symbol_error grew by"]);
    let part = &finding(&report, "slow-nic").components[0];
    assert!(
        part.nic.as_deref() == Some("mlx5_1") && part.guid.is_some() && part.pci_address.is_some()
    );
}

#[test]
fn a_host_whose_nics_are_all_slow_is_one_culprit_even_among_two() {
    for hosts in [2, 3, 8] {
        let report = h100(
            &format!("hosts = {hosts}\n{}", slow(&Vec::from_iter(8..16), 0.5)),
            "check",
        );
        assert_finds(
            &report,
            Verdict::Degraded,
            &[("slow-nic", &Vec::from_iter(8..16))],
        );
        assert_says(&report, "slow-nic", &["node02, all 8 NICs"]);
    }
}

#[test]
fn one_slow_pair_is_a_fault_of_the_route_only_if_it_stays_slow_alone() {
    let mut report = check(4, "");
    let pairs = &mut report.network.as_mut().unwrap().pairs;
    let again = NetworkPair {
        round: 4,
        follow_up: true,
        alone: true,
        ..pairs[0].clone()
    };
    pairs.push(again);
    let gpus = pairs[0].gpus;
    let slowed = |also_alone: bool| {
        with_pairs(report.clone(), |it| {
            it.rate = it.rate.map(|rate| {
                if it.gpus == gpus && (also_alone || !it.alone) {
                    6.0
                } else {
                    rate
                }
            });
        })
    };
    assert_finds(&slowed(true), Verdict::Degraded, &[("slow-route", &[])]);
    assert_finds(
        &slowed(false),
        Verdict::Healthy,
        &[("network-congested", &[])],
    );
}

#[test]
fn a_nic_that_also_carried_other_traffic_is_not_blamed() {
    let mut report = check(4, &slow(&[2], 0.5));
    for (times, verdict) in [(1.1, Verdict::Degraded), (4.0, Verdict::Inconclusive)] {
        let end = &mut report.network.as_mut().unwrap().endpoints[2];
        end.counted_bytes = Some((end.sent_bytes as f64 * times) as u64);
        judge::judge(&mut report);
        assert_eq!(report.verdict, verdict);
    }
}

#[test]
fn nics_that_are_all_slow_are_held_against_their_rate() {
    let all = Vec::from_iter(0..12);
    assert_healthy(&check(6, &slow(&all, 0.85)));
    assert_finds(
        &check(6, &slow(&all, 0.7)),
        Verdict::Inconclusive,
        &[("slow-network", &[])],
    );
    assert_finds(
        &check(6, &slow(&all, 0.3)),
        Verdict::Degraded,
        &[("slow-network", &[])],
    );
    let worse = check(6, &(slow(&all[1..], 0.7) + &slow(&[0], 0.3)));
    assert_finds(
        &worse,
        Verdict::Degraded,
        &[("slow-nic", &[0]), ("slow-network", &[])],
    );
}

#[test]
fn a_dead_nic_or_gpu_costs_only_its_own_result() {
    for (kind, keys, code) in [
        ("nic-silent", "", "nic-silent"),
        ("nic-down", "", "nic-down"),
        ("lost", "", "lost"),
        ("lost", "after_seconds = 3", "lost"),
    ] {
        for hosts in [2, 7] {
            let report = check(hosts, &fault(kind, 3, keys));
            assert_eq!(
                troubles(&report),
                [(code, vec![3])],
                "{kind} of {hosts}: {:#?}",
                report.findings
            );
            let mut others = network(&report).endpoints.iter().filter(|it| it.gpu != 3);
            assert!(
                others.all(|it| it.health == Some(Health::Healthy)),
                "{kind} of {hosts}"
            );
            assert!(report.elapsed_seconds < 70.0);
        }
    }
}

#[test]
fn rails_that_cannot_reach_each_other_are_no_fault() {
    let separate = "network.separate_rails = true\n";
    assert_healthy(&check(2, separate));
    let alone = h100(separate, "check --collectives");
    assert_healthy(&alone);
    assert_says(&alone, "network-unchecked", &["by design"]);
    let tie = check(2, &format!("{separate}{}", slow(&[3], 0.5)));
    assert_finds(&tie, Verdict::Degraded, &[("slow-nic", &[1, 3])]);
    assert!(finding(&tie, "slow-nic").alternatives);
    assert_finds(
        &check(5, &format!("{separate}{}", slow(&[3], 0.5))),
        Verdict::Degraded,
        &[("slow-nic", &[3])],
    );
}

#[test]
fn one_host_loops_through_its_nics_only_when_asked() {
    assert_healthy(&h100(&slow(&[5], 0.5), "check"));
    assert_finds(
        &h100(&slow(&[5], 0.5), "check --collectives"),
        Verdict::Degraded,
        &[("slow-nic", &[5])],
    );
    assert_eq!(network(&h100("", "check --collectives")).endpoints.len(), 8);
}

#[test]
fn errors_count_by_their_growth() {
    let errors = |rate| check(3, &fault("nic-errors", 1, &format!("per_second = {rate}")));
    assert_finds(&errors(1000.0), Verdict::Degraded, &[("nic-errors", &[1])]);
    assert_finds(&errors(0.3), Verdict::Healthy, &[("nic-errors", &[1])]);
}

#[test]
fn a_silent_fall_back_is_a_fault_and_one_that_was_asked_for_is_not() {
    for kind in ["tcp-fallback", "no-gpudirect"] {
        for hosts in [3, 6] {
            assert_finds(
                &check(hosts, &fault(kind, 2, "")),
                Verdict::Degraded,
                &[(kind, &[2, 3])],
            );
        }
        let everywhere = String::from_iter([0, 2, 4].map(|gpu| fault(kind, gpu, "")));
        assert_finds(&check(3, &everywhere), Verdict::Degraded, &[(kind, &[])]);
    }
    let asked = "nccl.environment.NCCL_IB_DISABLE = '1'";
    assert_finds(&check(3, asked), Verdict::Healthy, &[("tcp-fallback", &[])]);
}

#[test]
fn other_layouts_of_nics_are_healthy_and_their_faults_are_found() {
    for machine in [
        "base = 'hgx-a100'\nhosts = 3",
        "base = 'hgx-h100'\nhosts = 3\nnetwork.nics = 4",
        "base = 'hgx-h100'\nhosts = 3\nnetwork = { nics = 32, rate = 100 }",
        "base = 'hgx-h100'\nhosts = 3\nhost.virtual_machine = true",
        "base = 'gb200-nvl72'\nhosts = 3",
    ] {
        assert_healthy(&report(machine, "check"));
        let faulty = report(&format!("{machine}\n{}", slow(&[8], 0.5)), "check");
        assert_finds(&faulty, Verdict::Degraded, &[("slow-nic", &[8])]);
    }
    let sockets = report("base = 'pcie-4x'\nhosts = 3", "check");
    assert_healthy(&sockets);
    assert_eq!(network(&sockets).endpoints.len(), 3);
}

#[test]
fn without_nccl_or_in_a_slow_start_the_hosts_are_checked_and_the_network_is_not() {
    for (change, words) in [
        ("nccl.version = 0", "Install NCCL"),
        ("nccl.join_seconds = 900", "within 45 s"),
    ] {
        let report = check(3, change);
        assert_finds(
            &report,
            Verdict::Inconclusive,
            &[("network-unchecked", &[0, 1, 2, 3, 4, 5])],
        );
        assert_says(&report, "network-unchecked", &[words]);
        assert_eq!(report.tests[0].cells.len(), 6);
    }
}

#[test]
fn a_collective_is_judged_against_the_nics_and_searched_if_slow() {
    let run = |changes: &str, name: &str| {
        h100(
            &format!("hosts = 4\n{changes}"),
            &format!("collective {name} -b 4G -e 4G"),
        )
    };
    for name in ["all_reduce", "all_gather", "alltoall", "sendrecv"] {
        let healthy = run("", name);
        assert_healthy(&healthy);
        assert_says(
            &healthy,
            "collective-normal",
            &["8 × 400 Gb/s, which carry 384.0 GB/s"],
        );
        assert!(healthy.network.is_none());
        assert_finds(
            &run(&slow(&[13], 0.3), name),
            Verdict::Degraded,
            &[("slow-nic", &[13])],
        );
    }
    let unsearched = run(&slow(&[13], 0.3), "all_reduce --no-follow-up");
    assert_finds(&unsearched, Verdict::Degraded, &[("collective-slow", &[])]);
    let looped = "nccl.environment = { NCCL_P2P_DISABLE = '1', NCCL_SHM_DISABLE = '1' }\n";
    assert_healthy(&h100(looped, "collective all_reduce -g 8 -b 4G -e 4G"));
    let faulty = h100(
        &format!("{looped}{}", slow(&[6], 0.3)),
        "collective all_reduce -g 8 -b 4G -e 4G",
    );
    assert_finds(&faulty, Verdict::Degraded, &[("slow-nic", &[6])]);
}

#[test]
fn a_cluster_fits_one_screen_and_every_format_has_each_nic() {
    let machine = cluster(40, &(slow(&[51], 0.8) + &fault("nic-down", 4, "")));
    let shown = |format: &str| run_on(&machine, &format!("check -F {format}")).stdout;
    let text = shown("text");
    assert!(
        text.lines().count() < 40 && text.contains("sbatch --exclude=node03,node26\n"),
        "{text}"
    );
    assert_eq!(shown("exclude"), "node03,node26\n");
    assert_eq!(shown("csv").matches(",network,").count(), 79);
    let metrics = shown("prometheus");
    let low = Vec::from_iter(
        metrics
            .lines()
            .filter(|it| it.starts_with("linkgauge_nic_low") && it.ends_with(" 1")),
    );
    std::assert_matches!(&low[..], [line] if line.contains("host=\"node26\",gpu=\"51\",nic=\"mlx5_1\""));
    let page = shown("html");
    let place = |host: &str| page.find(&format!("<th>{host}</th>")).unwrap();
    assert!(place("node26") < place("node01") && place("node03") < place("node01"));
}

#[test]
fn a_host_whose_ranks_got_no_gpu_is_named_beside_the_others_results() {
    let mut report = check(3, "");
    let inventory = &mut report.inventory;
    inventory.hosts.push(Host {
        name: "dead".into(),
        ..Host::default()
    });
    let reason = "the driver did not start".into();
    inventory.absent_ranks.push(AbsentRank {
        rank: 6,
        host: 3,
        reason,
    });
    judge::judge(&mut report);
    assert_finds(&report, Verdict::Inconclusive, &[("unmeasured", &[])]);
    assert_says(
        &report,
        "unmeasured",
        &["dead: the driver did not start.", "without rank 6"],
    );
    report.settings.expected.gpus = Some(2);
    judge::judge(&mut report);
    assert_finds(&report, Verdict::Degraded, &[("gpus-missing", &[])]);
    report.settings.expected.gpus = None;
    let summary = "The fabric manager is not running.".into();
    let cause = Finding::new(
        Code::FabricManager,
        Severity::Fault,
        Confidence::Confirmed,
        summary,
    );
    report.inventory.hosts[3].cuda_fault = Some(cause);
    judge::judge(&mut report);
    assert_finds(&report, Verdict::Degraded, &[("fabric-manager", &[])]);
    assert_eq!(
        report.findings[0].components[0].host.as_deref(),
        Some("dead")
    );
}

#[test]
fn a_gpus_own_problem_neither_convicts_its_nic_nor_stops_the_others() {
    let link = h100(
        &format!(
            "hosts = 3\n{}",
            fault("slow", 9, "path = 'host'\nshare = 0.3")
        ),
        "check",
    );
    assert_finds(&link, Verdict::Degraded, &[("slow-host-link", &[9])]);
    let full = format!(
        "hosts = 3\noverride = [{{ gpus = [9], gpu.occupied_mib = 81000 }}]\n{}",
        slow(&[20], 0.5)
    );
    assert_finds(
        &h100(&full, "check"),
        Verdict::Degraded,
        &[("slow-nic", &[20]), ("unmeasured", &[9])],
    );
}

#[test]
fn what_was_not_loaded_or_cannot_be_true_is_not_healthy() {
    let all_down = String::from_iter((0..6).map(|gpu| fault("nic-down", gpu, "")));
    assert_finds(
        &check(3, &all_down),
        Verdict::Inconclusive,
        &[("nic-down", &[])],
    );
    let looped = h100(&fault("nic-silent", 5, ""), "check --collectives");
    assert_finds(
        &looped,
        Verdict::Inconclusive,
        &[("network-unchecked", &[5])],
    );
    let sound = check(3, "");
    let above = with_pairs(sound.clone(), |it| it.rate = Some(400.0));
    assert_finds(
        &above,
        Verdict::Inconclusive,
        &[("above-ceiling", &[0, 1, 2, 3, 4, 5])],
    );
    let renamed = |name: fn(&str) -> String, rate: f64| {
        let mut report = sound.clone();
        for end in &mut report.network.as_mut().unwrap().endpoints {
            end.connection.nics = vec![name(&end.connection.nics[0])];
        }
        with_pairs(report, |it| it.rate = Some(rate)).verdict
    };
    assert_eq!(renamed(|it| format!("{it}_dma"), 48.0), Verdict::Healthy);
    assert_eq!(
        renamed(|it| format!("{it}_dma"), 10.0),
        Verdict::Inconclusive
    );
    assert_eq!(renamed(|_| "virtual".into(), 10.0), Verdict::Inconclusive);
    assert_eq!(renamed(|_| "mlx5_0".into(), 48.0), Verdict::Inconclusive);
}

#[test]
fn a_collective_at_two_thirds_is_searched_and_a_slow_start_hides_no_fault() {
    let report = h100(
        &format!("hosts = 4\n{}", slow(&[13], 0.7)),
        "collective all_reduce -b 8G -e 8G",
    );
    assert_finds(&report, Verdict::Degraded, &[("slow-nic", &[13])]);
    let late = check(5, &format!("nccl.join_seconds = 20\n{}", slow(&[3], 0.2)));
    assert_finds(&late, Verdict::Degraded, &[("slow-nic", &[3])]);
}
