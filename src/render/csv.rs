//! A row for each cell, for spreadsheets and data frames.

use super::grid::Grid;
use super::network;
use super::words::{keyword, or_blank, origin, printable};
use crate::report::{
    Cell, Component, Endpoint, Failure, Finding, Origin, Position, Report, Severity, Unit,
};

/// One cell, with or without a result; the NICs of one GPU; or a finding.
#[derive(Clone, Copy)]
struct Row<'a> {
    number: usize,
    report: &'a Report,
    grid: Option<&'a Grid<'a>>,
    at: Option<Position>,
    gpu: Option<usize>,
    peer: Option<usize>,
    cell: Option<&'a Cell>,
    failure: Option<&'a Failure>,
    finding: Option<&'a Finding>,
    part: Option<&'a Component>,
    endpoint: Option<&'a Endpoint>,
}

impl<'a> Row<'a> {
    fn of_report(number: usize, report: &'a Report) -> Self {
        Self {
            number,
            report,
            grid: None,
            at: None,
            gpu: None,
            peer: None,
            cell: None,
            failure: None,
            finding: None,
            part: None,
            endpoint: None,
        }
    }

    fn for_cells(self, grid: &'a Grid) -> impl Iterator<Item = Self> {
        let row = move |at: Option<Position>, cell, failure| {
            let (gpu, peer) = at.map_or_default(|at| grid.ends(at));
            Self {
                grid: Some(grid),
                at,
                gpu,
                peer,
                cell,
                failure,
                ..self
            }
        };
        let measured = grid.test.cells.iter();
        let failed = grid.test.failures.iter().flat_map(move |failure| {
            or_blank(&failure.cells).map(move |at| row(at.copied(), None, Some(failure)))
        });
        (measured.map(move |cell| row(Some(cell.position()), Some(cell), None))).chain(failed)
    }

    fn for_endpoints(self) -> impl Iterator<Item = Self> {
        network::endpoints(self.report)
            .iter()
            .map(move |endpoint| Self {
                gpu: Some(endpoint.gpu),
                endpoint: Some(endpoint),
                ..self
            })
    }

    fn for_own_failures(self) -> impl Iterator<Item = Self> {
        self.report.failures.iter().map(move |failure| Self {
            gpu: failure.gpus.first().copied(),
            failure: Some(failure),
            ..self
        })
    }

    /// A row for each part that a finding names, or else each GPU. There is always one, to hold
    /// the verdict.
    fn for_findings(self) -> impl Iterator<Item = Self> {
        or_blank(&self.report.findings).flat_map(move |finding| {
            let parts = finding.map_or(&[][..], |it| &it.components);
            let gpus = finding.map_or(&[][..], |it| &it.gpus).iter();
            let mut rows = Vec::from_iter(parts.iter().map(|part| (Some(part), part.gpu)));
            if parts.iter().all(|part| part.gpu.is_none()) {
                rows.extend(gpus.map(|&gpu| (None, Some(gpu))));
            }
            rows.extend(rows.is_empty().then_some((None, None)));
            (rows.into_iter()).map(move |(part, gpu)| Self {
                finding,
                part,
                gpu,
                ..self
            })
        })
    }

    fn value(&self) -> Option<f64> {
        self.endpoint
            .map_or(self.cell.map(|it| it.value), |it| it.rate)
    }

    fn ceiling(&self) -> Option<f64> {
        self.endpoint
            .map_or_else(|| self.cell?.ceiling, |it| it.ceiling)
    }

    fn name(&self, gpu: Option<usize>) -> Option<String> {
        text(&self.report.inventory.gpus.get(gpu?)?.name)
    }

    fn host(&self, gpu: Option<usize>) -> Option<String> {
        let inventory = &self.report.inventory;
        match gpu {
            Some(gpu) => text(&inventory.host_of(gpu)?.name),
            // A cell that belongs to no single GPU belongs to every host.
            None => {
                let names: Vec<&str> = inventory.hosts.iter().map(|h| h.name.as_str()).collect();
                text(&names.join(" "))
            }
        }
    }

    fn beside(&self, name: &str) -> Option<String> {
        let beside = self.grid?.beside(self.cell?);
        number(beside.iter().find(|beside| beside.0 == name)?.1)
    }
}

/// A title, and the field under it in a row.
pub(super) type Column<R> = (&'static str, fn(&R) -> Option<String>);

pub(super) fn titles() -> String {
    header(&columns())
}

pub(super) fn rows(number: usize, report: &Report) -> String {
    let tests: Vec<Grid> = report.tests.iter().map(Grid::new).collect();
    let row = Row::of_report(number, report);
    let cells = tests.iter().flat_map(|test| row.for_cells(test));
    let mut cells = cells.chain(row.for_endpoints()).peekable();
    match cells.peek() {
        Some(_) => {
            let findings = row
                .for_findings()
                .filter(|it| it.finding.is_some_and(|it| it.severity > Severity::Info));
            body(
                &columns(),
                cells.chain(row.for_own_failures()).chain(findings),
            )
        }
        None => body(&columns(), row.for_findings()),
    }
}

fn columns<'a>() -> Vec<Column<Row<'a>>> {
    vec![
        ("report", |r| number(r.number)),
        ("origin", |r| Some(origin(r.report))),
        ("file", |r| match &r.report.origin {
            Origin::Log { file, .. } => text(file),
            _ => None,
        }),
        ("interrupted", |r| number(r.report.interrupted)),
        ("verdict", |r| Some(keyword(&r.report.verdict))),
        ("test", |r| {
            r.endpoint
                .map_or_else(|| text(&r.grid?.test.name), |_| text("network"))
        }),
        ("row", |r| number(r.at?.row)),
        ("column", |r| number(r.at?.column)),
        ("host", |r| match r.part.and_then(|it| it.host.as_ref()) {
            Some(host) => text(host),
            None => r.host(r.gpu),
        }),
        ("gpu", |r| number(r.gpu?)),
        ("gpu_name", |r| r.name(r.gpu)),
        ("peer_host", |r| r.host(Some(r.peer?))),
        ("peer", |r| number(r.peer?)),
        ("peer_name", |r| r.name(r.peer)),
        ("size_bytes", |r| number(r.cell?.size?)),
        ("at_seconds", |r| number(r.cell?.at_seconds?)),
        ("value", |r| number(r.value()?)),
        ("unit", |r| {
            text(
                r.endpoint
                    .map(|_| Unit::GigabytesPerSecond)
                    .or(r.grid.map(|it| it.test.unit))?
                    .symbol(),
            )
        }),
        ("ceiling", |r| number(r.ceiling()?)),
        ("share", |r| {
            number(
                r.cell
                    .map_or_else(|| Some(r.value()? / r.ceiling()?), Cell::share)?,
            )
        }),
        ("spread", |r| number(r.cell?.spread?)),
        ("health", |r| match r.failure {
            Some(failure) => Some(keyword(&failure.kind)),
            None => Some(keyword(
                &r.endpoint.map_or_else(|| r.cell?.health, |it| it.health)?,
            )),
        }),
        ("outward", |r| r.beside("outward")),
        ("back", |r| r.beside("back").or(r.beside("other way"))),
        ("algbw", |r| number(r.cell?.algbw?)),
        ("datatype", |r| {
            text(&r.grid?.test.collective.as_ref()?.datatype)
        }),
        ("operation", |r| {
            text(&r.grid?.test.collective.as_ref()?.operation)
        }),
        ("message", |r| match r.finding {
            Some(finding) => text(&finding.summary),
            None => text(
                r.endpoint
                    .map_or_else(|| Some(&r.failure?.message), |it| it.error.as_ref())?,
            ),
        }),
        ("finding", |r| text(&r.finding?.code)),
        ("severity", |r| Some(keyword(&r.finding?.severity))),
        ("component", |r| text(&r.part?.name)),
        ("uuid", |r| text(r.part?.uuid.as_ref()?)),
        ("serial", |r| text(r.part?.serial.as_ref()?)),
        ("module_id", |r| number(r.part?.module_id?)),
        ("pci_address", |r| text(r.part?.pci_address.as_ref()?)),
        ("nic", |r| {
            text(
                &r.endpoint
                    .map(network::nics)
                    .or_else(|| r.part?.nic.clone())?,
            )
        }),
        ("rail", |r| number(r.endpoint?.rail)),
        ("transport", |r| {
            text(r.endpoint?.connection.transport.as_ref()?)
        }),
        ("gpudirect", |r| number(r.endpoint?.connection.gpudirect?)),
    ]
}

pub(super) fn number(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

/// An apostrophe keeps a spreadsheet from reading the text as a formula.
pub(super) fn text(text: &str) -> Option<String> {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let text = printable(text);
    Some(if is_formula { format!("'{text}") } else { text })
}

pub(super) fn header<R>(columns: &[Column<R>]) -> String {
    Vec::from_iter(columns.iter().map(|column| column.0)).join(",") + "\n"
}

pub(super) fn body<R>(columns: &[Column<R>], rows: impl Iterator<Item = R>) -> String {
    let write = || {
        let mut writer = csv::Writer::from_writer(Vec::new());
        for row in rows {
            let fields = columns
                .iter()
                .map(|column| column.1(&row).unwrap_or_default());
            writer.write_record(fields).ok()?;
        }
        String::from_utf8(writer.into_inner().ok()?).ok()
    };
    // Writing to memory cannot fail, and everything written is UTF-8.
    write().unwrap_or_default()
}
