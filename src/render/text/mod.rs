//! Text for people.
//!
//! A run's text is its [`header`], each [`test`] and the [`summary`], so it can be streamed.

mod check;
mod curve;
mod matrix;
mod network;
mod overall;

pub(super) use overall::overall;

use anstyle::Style;

use super::grid::{Entry, Grid, LIST_LIMIT, Mark};
use super::page::{BAD, BOLD, DIM, DOUBT, GOOD, PLAIN, Page, Span, span};
use super::words::{self, count, keyword};
use crate::catalog::TESTS;
use crate::report::{Command, Finding, Report, Severity, Status, TestResult, Unit, Verdict};

pub fn report(report: &Report, verbose: bool) -> String {
    let each_test =
        || Vec::from_iter(report.tests.iter().map(|it| test(report, it, verbose))).concat();
    let body = match report.command {
        Command::Check if verbose => each_test() + &check::screen(report, true),
        Command::Check => check::screen(report, false),
        _ => each_test(),
    };
    [header(report), body, summary(report)].concat()
}

/// Where the results come from, and every host with its GPUs.
pub fn header(report: &Report) -> String {
    let mut page = masthead(words::provenance(report), words::caveat(report));
    for machine in words::kinds_of_machines(&report.inventory) {
        page.line(machine);
    }
    // A run that died may not have got as far as its GPUs.
    if is_log(report) && report.inventory.gpus.is_empty() {
        let hosts = report
            .inventory
            .hosts
            .iter()
            .filter(|it| !it.name.is_empty());
        hosts.for_each(|host| page.line(&host.name));
    }
    if is_brief(report) {
        page.blank();
    }
    page.into_string()
}

/// One test's results. Waived tests are left to the summary.
pub fn test(report: &Report, test: &TestResult, verbose: bool) -> String {
    if test.status == Status::Waived {
        return String::new();
    }
    let mut page = Page::default();
    let grid = Grid::new(test);
    let curves = grid.curves().len();
    if curves > 1 && is_log(report) && !verbose {
        matrix::brief_by_size(&mut page, test);
    } else if curves > 0 {
        curve::show(&mut page, report, &grid, verbose);
    } else if is_brief(report) && !(verbose && grid.entries.len() > 1) {
        matrix::brief(&mut page, &grid);
    } else {
        matrix::show(&mut page, &report.inventory, &grid);
    }
    if verbose {
        matrix::samples(&mut page, &report.inventory, &grid);
    }
    failures(&mut page, [test], verbose);
    page.into_string()
}

/// Waivers, notes, findings, and the verdict on the last line.
pub fn summary(report: &Report) -> String {
    let mut page = Page::default();
    page.blank();
    for (reason, names) in words::waivers(report) {
        let tests = match names.len() {
            ..=2 => names.join(" and "),
            many => count(many, "test"),
        };
        page.paragraph(span(DIM, "Waived: "), &format!("{tests}: {reason}"));
    }
    notes(&mut page, &report.notes);
    if report.interrupted {
        page.line(span(DOUBT, words::INTERRUPTED));
    }
    for found in words::findings(report) {
        page.gap();
        finding(&mut page, found, None);
    }
    let excluded = super::exclude::hosts(&report.findings);
    if report.inventory.hosts.len() > 1 && !excluded.is_empty() {
        page.gap();
        page.spans([
            span(BOLD, "Keep jobs away with: "),
            format!("sbatch --exclude={excluded}").into(),
        ]);
    }
    verdict(&mut page, report.verdict, &words::tally(report));
    page.into_string()
}

/// Every test, for `-l`.
pub fn list() -> String {
    let mut page = Page::default();
    for test in TESTS {
        let remark = match test {
            _ if test.is_multinode() => " (under mpirun or srun)",
            _ if test.is_sweep_only() => " (with `linkgauge sweep`)",
            _ => "",
        };
        let index = format!("{:>2}  ", test.index);
        page.spans([index.into(), span(BOLD, test.name), span(DIM, remark)]);
        page.line(format!("    {}", test.description()));
    }
    page.into_string()
}

fn is_log(report: &Report) -> bool {
    report.is_log()
}

/// Whether tests take two lines each, with no blank line between them.
fn is_brief(report: &Report) -> bool {
    report.command == Command::Run && (report.inventory.gpus.len() == 1 || is_log(report))
}

/// A new page, which says what it is about and warns of results that are not real.
pub(super) fn masthead(title: String, caveat: Option<String>) -> Page {
    let mut page = Page::default();
    page.line(span(BOLD, title));
    if let Some(caveat) = caveat {
        page.line(span(DOUBT, caveat));
    }
    page
}

pub(super) fn notes(page: &mut Page, notes: &[String]) {
    for note in notes {
        page.paragraph(span(DIM, "Note: "), note);
    }
}

fn verdict_style(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Healthy => GOOD,
        Verdict::Inconclusive => DOUBT,
        Verdict::Degraded | Verdict::Failed => BAD,
    }
}

pub(super) fn verdict(page: &mut Page, verdict: Verdict, tally: &str) {
    page.gap();
    let verdict = span(
        verdict_style(verdict),
        format!("Verdict: {}", keyword(&verdict)),
    );
    page.spans([verdict, format!(" ({tally})").into()]);
}

/// `subject` names the result that the finding is about, where there are several.
pub(super) fn finding(page: &mut Page, finding: &Finding, subject: Option<&str>) {
    let style = match finding.severity {
        Severity::Fault => BAD,
        Severity::Warning => DOUBT,
        Severity::Info => BOLD,
    };
    let severity = keyword(&finding.severity).to_uppercase();
    page.spans([
        span(style, format!("{severity} {}", finding.code)),
        subject.map_or_default(|it| format!(" {it}")).into(),
        span(DIM, format!(" (cause {})", keyword(&finding.confidence))),
    ]);
    page.paragraph("  ", &finding.summary);
    for evidence in &finding.evidence {
        page.paragraph("  - ", evidence);
    }
    for part in words::parts(finding) {
        page.paragraph("  ", &part);
    }
    if !finding.next.is_empty() {
        page.paragraph(span(BOLD, "  Next: "), &finding.next);
    }
}

fn failures<'a>(page: &mut Page, tests: impl IntoIterator<Item = &'a TestResult>, all: bool) {
    let failures: Vec<_> = tests.into_iter().flat_map(|test| &test.failures).collect();
    let limit = if all { usize::MAX } else { LIST_LIMIT };
    for failure in failures.iter().take(limit) {
        let lead = match Mark::of_failure(failure.kind) {
            Mark::Failed => span(BAD, "  FAILED: "),
            _ => span(DOUBT, "  Not measured: "),
        };
        page.paragraph(lead, &failure.message);
    }
    page.left_out("  ", failures.len(), limit);
}

fn style(mark: Option<Mark>) -> Style {
    match mark {
        Some(mark) if mark.is_bad() => BAD,
        Some(_) => DOUBT,
        None => PLAIN,
    }
}

/// A result and the sign of its mark, or a space, so that the digits of a column line up.
fn marked(entry: Entry, scale: f64) -> Span {
    let is_signed = entry.cell().and(entry.mark()).is_some();
    let padding = if is_signed { "" } else { " " };
    span(style(entry.mark()), entry.text(scale) + padding)
}

/// Explains the signs that follow results.
fn legend(page: &mut Page, marks: impl IntoIterator<Item = Mark>, unit: Unit) {
    let signed = marks.into_iter().filter(|mark| mark.sign().len() == 1);
    let explain = |mark: Mark| format!("  {} {}", mark.sign(), mark.word(unit));
    let spans: Vec<Span> = signed.map(|m| span(style(Some(m)), explain(m))).collect();
    if !spans.is_empty() {
        page.spans(spans);
    }
}
