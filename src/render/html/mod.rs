//! One self-contained web page, with no scripts. maud escapes every name.

mod chart;
mod heat;
mod network;
mod topology;

use maud::{DOCTYPE, Html, html};

use super::grid::{Entry, Grid, Mark};
use super::sensors;
use super::words::{self, count, keyword};
use crate::report::{Finding, Gpu, Inventory, Report, Status, TestResult, Verdict, size_in_words};

pub(super) fn title(reports: &[Report]) -> String {
    match reports {
        [report] => format!("{} ({})", keyword(&report.verdict), words::tally(report)),
        _ => count(reports.len(), "report"),
    }
}

/// What stands before a page's articles, and after them.
pub(super) fn frame(title: &str) -> [String; 2] {
    let head = html! {
        (DOCTYPE)
        (Html::from_already_escaped_const("<html lang=\"en\">"))
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { "linkgauge: " (title) }
            style { (Html::from_already_escaped_const(include_str!("style.css"))) }
        }
    };
    [head.into_string() + "<body>", "</body></html>\n".to_owned()]
}

pub(super) fn article(report: &Report) -> Html {
    let ran = || report.tests.iter().filter(|t| t.status != Status::Waived);
    let tests: Vec<Grid> = ran().map(Grid::new).collect();
    let (waivers, excluded) = (
        words::waivers(report),
        super::exclude::hosts(&report.findings),
    );
    html! {
        article {
            (masthead(&words::provenance(report), report.verdict, &words::tally(report), words::caveat(report)))
            @if report.interrupted { p.caveat { (words::INTERRUPTED) } }
            @for found in words::findings(report) { (finding(found, None, html! {})) }
            @if report.inventory.hosts.len() > 1 && !excluded.is_empty() {
                p { b { "Keep jobs away with: " } code { "sbatch --exclude=" (excluded) } }
            }
            (notes(&report.notes))
            @if let Some(map) = network::map(report) { (map) }
            @if !report.inventory.gpus.is_empty() {
                h2 { "Machine" }
                (topology::pictures(report, &tests))
                (gpus(&report.inventory))
                (errors(&report.inventory))
            }
            @if !tests.is_empty() { h2 { "Tests" } }
            @for grid in &tests { (test(report, grid)) }
            @if !waivers.is_empty() { h2 { "Waived" } }
            @for (reason, names) in waivers {
                details {
                    summary { (count(names.len(), "test")) ": " (reason) }
                    p { code { (names.join(", ")) } }
                }
            }
        }
    }
}

pub(super) fn masthead(title: &str, verdict: Verdict, tally: &str, caveat: Option<String>) -> Html {
    let verdict = keyword(&verdict);
    html! {
        p.soft { (title) }
        h1.(verdict) { "Verdict: " (verdict) }
        p { (tally) }
        @if let Some(caveat) = caveat { p.caveat { (caveat) } }
    }
}

pub(super) fn notes(notes: &[String]) -> Html {
    html! { @for note in notes { p.soft { "Note: " (prose(note)) } } }
}

/// `subject` names the result that the finding is about, where there are several.
pub(super) fn finding(finding: &Finding, subject: Option<&str>, details: Html) -> Html {
    let severity = keyword(&finding.severity);
    html! {
        section.finding.(severity) {
            h3 {
                strong { (severity.to_uppercase()) } " "
                @if let Some(subject) = subject { (subject) ": " }
                (prose(&finding.summary))
            }
            p.soft { code { (finding.code) } ", cause " (keyword(&finding.confidence)) }
            ul { @for evidence in &finding.evidence { li { (prose(evidence)) } } }
            @for part in words::parts(finding) { p { (part) } }
            @if !finding.next.is_empty() { p { b { "Next: " } (prose(&finding.next)) } }
            (details)
        }
    }
}

/// Sets commands as code.
fn prose(text: &str) -> Html {
    let (text, command) = words::closing_command(text);
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
        @if !command.is_empty() { code { (command) } }
    }
}

/// A table that is folded away under its summary.
pub(super) fn word_table<const N: usize>(
    summary: &str,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Html {
    html! {
        details {
            summary { (summary) }
            (open_table(titles, rows))
        }
    }
}

pub(super) fn open_table<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Html {
    html! {
        .scroll { table.words {
            tr { @for title in titles { th { (title) } } }
            @for row in rows { tr { @for word in row { td { (word) } } } }
        } }
    }
}

fn gpus(inventory: &Inventory) -> Html {
    let rows = inventory.gpus.iter().enumerate().map(|(index, gpu)| {
        let [serial, module, part, vbios] = sensors::identity(gpu).map(|fact| fact.2);
        [
            Some(index.to_string()),
            inventory.host_of(index).map(|host| host.name.clone()),
            gpu.rank.map(|rank| rank.to_string()),
            Some(gpu.name.clone()),
            gpu.pci_address.clone(),
            gpu.uuid.clone(),
            serial,
            module,
            part,
            vbios,
        ]
        .map(Option::unwrap_or_default)
    });
    let [serial, module, part, vbios] = sensors::identity(&Gpu::default()).map(|fact| fact.1);
    let titles = [
        "GPU", "Host", "Rank", "Name", "Address", "UUID", serial, module, part, vbios,
    ];
    word_table("Each GPU's host, rank, address and identity", titles, rows)
}

/// GPUs that read alike share a row.
fn errors(inventory: &Inventory) -> Html {
    let describe = |(index, gpu)| {
        let facts = sensors::in_words(gpu).into_iter();
        let facts = facts.map(|(name, value)| format!("{name}: {value}"));
        let xids = inventory.xids_of(index).map(ToString::to_string);
        let facts = Vec::from_iter(facts.chain(xids)).join("; ");
        (!facts.is_empty()).then_some((facts, index))
    };
    let groups = words::in_order(inventory.gpus.iter().enumerate().filter_map(describe));
    let rows = (groups.iter()).map(|(facts, gpus)| [words::ranges(gpus), facts.clone()]);
    html! {
        @if !groups.is_empty() {
            (word_table("States and error counters", ["GPUs", "As last read"], rows))
        }
    }
}

fn test(report: &Report, grid: &Grid) -> Html {
    let test = grid.test;
    let is_curve = !grid.curves().is_empty();
    let size = grid.cells().find_map(|c| c.size).filter(|_| !is_curve);
    html! {
        section {
            h3 { (words::description(test)) }
            p.soft {
                code { (test.name) }
                @if let Some(size) = size { ", " (size_in_words(size)) }
                @if let Some(label) = words::label(report) { ", " (label) }
            }
            @if is_curve {
                (chart::curves(&report.inventory, grid))
            } @else {
                (heat::map(&report.inventory, grid))
            }
            (failures(test))
        }
    }
}

fn failures(test: &TestResult) -> Html {
    html! {
        @for failure in &test.failures {
            @let mark = Mark::of_failure(failure.kind);
            p.failure.(if mark == Mark::Failed { "failed" } else { "warning" }) {
                strong { (mark.word(test.unit).to_uppercase()) } " " (failure.message)
            }
        }
    }
}

/// The style class for an entry.
fn tone(entry: Entry) -> &'static str {
    match entry.mark() {
        Some(mark) if mark.is_bad() => "bad",
        Some(_) => "doubt",
        None => "",
    }
}
