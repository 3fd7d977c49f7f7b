//! A line for each rail.

use std::collections::BTreeSet;

use super::style;
use crate::render::network::{effort, mark, marked_rate, nics, transport};
use crate::render::page::{BOLD, DIM, Page, Span, span};
use crate::render::words::{group, percent, rounded};
use crate::report::{Endpoint, Report};
use crate::stats::median;

pub(super) fn show(page: &mut Page, report: &Report, verbose: bool) {
    let Some(network) = report
        .network
        .as_ref()
        .filter(|it| it.endpoints.iter().any(|it| it.rate.is_some()))
    else {
        return;
    };
    let line = |ends: Vec<&Endpoint>| {
        let usual = |word: fn(&Endpoint) -> String| {
            let counts = group(ends.iter().map(|it| (word(it), ())));
            let most = counts.into_iter().find(|it| 2 * it.1.len() > ends.len());
            most.map_or("various".into(), |it| it.0)
        };
        let order = |it: &Endpoint| (mark(it).is_none(), it.rate.map(f64::to_bits));
        let worst = ends.iter().min_by_key(|it| order(it))?;
        let rate = median(&Vec::from_iter(ends.iter().filter_map(|it| it.rate)));
        let shares = Vec::from_iter(ends.iter().filter_map(|it| Some(it.rate? / it.ceiling?)));
        let hosts = BTreeSet::from_iter(
            ends.iter()
                .filter_map(|it| Some(report.inventory.gpus.get(it.gpu)?.host)),
        );
        let padding = if mark(worst).is_none() { " " } else { "" };
        Some(vec![
            format!("rail {}", worst.rail).into(),
            usual(nics).into(),
            usual(transport).into(),
            hosts.len().to_string().into(),
            rate.map_or_default(rounded).into(),
            span(DIM, median(&shares).map_or_default(percent)),
            span(style(mark(worst)), marked_rate(worst) + padding),
            span(
                DIM,
                report
                    .inventory
                    .host_of(worst.gpu)
                    .map_or("", |it| &it.name),
            ),
        ])
    };
    let titles = ["", "NIC", "transport", "hosts", "median", "", "worst ", ""];
    let mut table = vec![Vec::<Span>::from(titles.map(|it| span(BOLD, it)))];
    let lines = group(
        network
            .endpoints
            .iter()
            .map(|it| ((it.rail, verbose.then_some(it.gpu)), it)),
    );
    table.extend(lines.into_values().filter_map(line));
    page.gap();
    page.table(table, |column| matches!(column, 0..=2 | 7));
    let key = format!(
        "  GB/s each way with a NIC's best partner, and the share of the ceiling; {}.",
        effort(network)
    );
    page.line(span(DIM, key));
}
