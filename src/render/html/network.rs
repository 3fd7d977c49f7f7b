//! A map of hosts by rails, with the culprits first.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Html, html};

use crate::render::grid::Mark;
use crate::render::network::{effort, mark, marked_rate, nics, transport};
use crate::render::words::{faulty_hosts, group};
use crate::report::{Endpoint, Report};

pub(super) fn map(report: &Report) -> Option<Html> {
    let (network, inventory) = (report.network.as_ref()?, &report.inventory);
    let rails = BTreeSet::from_iter(network.endpoints.iter().map(|it| it.rail));
    let best = network
        .endpoints
        .iter()
        .filter_map(|it| it.rate)
        .reduce(f64::max)?;
    let hosts = group(
        network
            .endpoints
            .iter()
            .filter_map(|it| Some((inventory.gpus.get(it.gpu)?.host, (it.rail, it)))),
    );
    let mut hosts = Vec::from_iter(
        hosts
            .into_iter()
            .map(|(host, ends)| (host, BTreeMap::from_iter(ends))),
    );
    let faulty = faulty_hosts(report);
    hosts.sort_by_key(|(host, ends)| {
        (
            !faulty.contains(host),
            ends.values().all(|it| mark(it).is_none()),
        )
    });
    let cell = |endpoint: Option<&&Endpoint>| match endpoint {
        None => html! { td.soft { "–" } },
        Some(it) => html! {
            td.heat.(mark(it).map_or("", |it| if it == Mark::Low { "bad" } else { "doubt" }))
                style={ "--shade:" ((it.rate.unwrap_or(0.0) / best * 10.0).round()) }
                title={ "GPU " (it.gpu) ", " (nics(it)) ", " (transport(it)) } { (marked_rate(it)) }
        },
    };
    Some(html! {
        h2 { "Network" }
        p.soft {
            "GB/s each way with each NIC's best partner, from " (effort(network)) ". "
            "! is low, ? is not judged, and – is a NIC that is down or absent. Hosts with findings come first."
        }
        .scroll.tall { table {
            tr { th {} @for rail in &rails { th { "rail " (rail) } } }
            @for (host, ends) in &hosts {
                tr {
                    th { (inventory.hosts.get(*host).map_or("", |it| &it.name)) }
                    @for rail in &rails { (cell(ends.get(rail))) }
                }
            }
        } }
    })
}
