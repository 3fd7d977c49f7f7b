//! One test at one size: two lines, a row of GPUs, a matrix, or its outliers.

use std::fmt::Write;

use super::{legend, marked, style};
use crate::render::grid::{Entry, Grid, WIDEST};
use crate::render::page::{BOLD, DIM, Page, Span, span};
use crate::render::words::{self, count, group, percent, rounded};
use crate::report::{Cell, Inventory, Position, TestResult, size_in_words};

/// The room for a name beside its result.
const NAME_WIDTH: usize = 39;

/// A test in two lines.
pub(super) fn brief(page: &mut Page, grid: &Grid) {
    let test = grid.test;
    if grid.entries.len() > 1 {
        name_line(page, test);
        page.paragraph("  ", &grid.digest());
        return tally(page, grid);
    }
    let mut name = String::with_capacity(NAME_WIDTH);
    let _ = write!(name, "{:NAME_WIDTH$}", test.name);
    let mut measured = String::with_capacity(2 * NAME_WIDTH);
    for cell in grid.cells() {
        let _ = write!(
            measured,
            " {:>6} {:<4}",
            rounded(cell.value),
            test.unit.symbol()
        );
        let details = [cell.spread.map(words::spread), grid.shares()];
        measured.extend(details.iter().flatten().flat_map(|detail| ["  ", detail]));
    }
    let mut line = vec![span(BOLD, name), measured.into()];
    for mark in grid.marks().into_keys() {
        let word = mark.word(test.unit).to_uppercase();
        line.push(span(style(Some(mark)), format!("  {word}")));
    }
    page.spans(line);
    let asides = grid.asides().join(", ");
    let colon = if asides.is_empty() { "" } else { ": " };
    let description = ["  ", &words::description(test), colon].concat();
    page.spans([span(DIM, description), asides.into()]);
}

/// A test at several sizes on several GPUs, in a line or two for each size.
pub(super) fn brief_by_size(page: &mut Page, test: &TestResult) {
    name_line(page, test);
    for (size, cells) in group(test.cells.iter().map(|cell| (cell.size, cell.clone()))) {
        let mut part = TestResult::new(&test.name, test.unit, test.rows, test.columns);
        part.cells = cells;
        let grid = Grid::new(&part);
        let size = size.map_or("unknown size".into(), size_in_words);
        page.paragraph(format!("  {size}: "), &grid.digest());
        tally(page, &grid);
    }
}

fn name_line(page: &mut Page, test: &TestResult) {
    let description = ["  ", &words::description(test)].concat();
    page.spans([span(BOLD, &test.name), span(DIM, description)]);
}

/// A line for each mark, with the GPUs or the number of pairs that bear it.
fn tally(page: &mut Page, grid: &Grid) {
    for (mark, positions) in grid.marks() {
        let gpus = positions.iter().filter_map(|&at| grid.ends(at).0);
        let bearers = match grid.is_square() {
            true => format!("{} of {} pairs", positions.len(), grid.entries.len()),
            false => words::numbered("GPU", &gpus.collect::<Vec<_>>()),
        };
        let word = mark.word(grid.test.unit).to_uppercase();
        page.paragraph(span(style(Some(mark)), format!("  {word}: ")), &bearers);
    }
}

pub(super) fn heading(page: &mut Page, grid: &Grid, size: Option<u64>) {
    let size = size.map(|size| format!(", {}", size_in_words(size)));
    let detail = format!("  {}{}", grid.test.name, size.unwrap_or_default());
    page.blank();
    page.spans([span(BOLD, words::description(grid.test)), span(DIM, detail)]);
}

pub(super) fn show(page: &mut Page, inventory: &Inventory, grid: &Grid) {
    heading(page, grid, grid.cells().find_map(|cell| cell.size));
    let gpus = grid.gpus();
    if gpus.len() > WIDEST {
        return outliers(page, inventory, grid);
    }
    if grid.is_square() {
        square(page, grid, &gpus);
    } else if !grid.entries.is_empty() {
        row(page, grid);
    }
    legend(page, grid.marks().into_keys(), grid.test.unit);
}

/// A column for each GPU, and a line for each thing known about it.
fn row(page: &mut Page, grid: &Grid) {
    let mut table = Vec::new();
    let gpu = |&at: &Position| match grid.ends(at).0 {
        Some(gpu) => span(DIM, format!("GPU {gpu} ")),
        None => span(DIM, "all GPUs "),
    };
    table.push(labelled("", grid.entries.keys().map(gpu)));
    let values = grid.entries.values().map(|&entry| marked(entry, 1.0));
    table.push(labelled(grid.test.unit.symbol(), values));
    let mut add = |label: &str, values: Vec<Option<f64>>, show: fn(f64) -> String| {
        if values.iter().any(Option::is_some) {
            let pad = |value: Option<f64>| (value.map_or_default(show) + " ").into();
            table.push(labelled(label, values.into_iter().map(pad)));
        }
    };
    for (name, values) in grid.rows_beside() {
        add(name, values, rounded);
    }
    let each = |value: &dyn Fn(&Cell) -> Option<f64>| {
        grid.entries.values().map(|e| value(e.cell()?)).collect()
    };
    let total = grid.total().filter(|&total| total > 0.0);
    add(
        "of the total",
        each(&|cell| Some(cell.value / total?)),
        percent,
    );
    add("of the ceiling", each(&Cell::share), percent);
    add("spread", each(&|cell| cell.spread), words::spread);
    page.table(table, |column| column == 0);
    if let Some(total) = total {
        page.line(format!("  Total: {} GB/s", rounded(total)));
    }
}

fn square(page: &mut Page, grid: &Grid, gpus: &[usize]) {
    let mut matrix = |corner: &str, show: &dyn Fn(Entry) -> Span| {
        let names = gpus.iter().map(|gpu| span(DIM, format!("GPU {gpu} ")));
        let mut table = vec![labelled(corner, names)];
        for &row in gpus {
            let entry = |&column: &usize| match grid.entries.get(&Position { row, column }) {
                Some(&entry) => show(entry),
                None => span(DIM, "- "),
            };
            table.push(labelled(&format!("GPU {row}"), gpus.iter().map(entry)));
        }
        page.table(table, |column| column == 0);
    };
    let directions = |entry: Entry| match grid.beside(entry.cell()?)[..] {
        // Each direction loses a digit, to keep eight GPUs within a terminal's width.
        [(_, out), (_, back)] if out.max(back) < 99.95 => Some(format!("{out:.1}/{back:.1} ")),
        [(_, out), (_, back)] => Some(format!("{out:.0}/{back:.0} ")),
        _ => None,
    };
    let unit = grid.test.unit.symbol();
    if grid.entries.values().any(|&e| directions(e).is_some()) {
        let show = |entry: Entry| directions(entry).map_or_else(|| marked(entry, 1.0), Span::from);
        matrix("out/back", &show);
        matrix(&format!("sum, {unit}"), &|entry| marked(entry, 1.0));
    } else {
        matrix(unit, &|entry| marked(entry, 1.0));
    }
    page.paragraph("  ", &grid.overview());
}

/// A summary, then the marked cells or else the slowest.
fn outliers(page: &mut Page, inventory: &Inventory, grid: &Grid) {
    page.paragraph("  ", &grid.digest());
    tally(page, grid);
    page.line(format!(
        "  The worst of {}:",
        count(grid.entries.len(), "cell")
    ));
    let line = |(at, entry): (Position, Entry)| {
        let share = entry.cell().and_then(Cell::share).map(percent);
        let place = format!("  {}", grid.place(inventory, at));
        vec![
            place.into(),
            marked(entry, 1.0),
            share.unwrap_or_default().into(),
        ]
    };
    let worst = grid.worst().into_iter();
    page.table(worst.map(line).collect(), |column| column == 0);
}

pub(super) fn samples(page: &mut Page, inventory: &Inventory, grid: &Grid) {
    for cell in (grid.test.cells.iter()).filter(|cell| !cell.samples.is_empty()) {
        let mut about = vec![grid.place(inventory, cell.position())];
        about.extend(cell.size.map(size_in_words));
        about.extend(cell.at_seconds.map(|at| format!("at {at:.1} s")));
        let samples: Vec<String> = cell.samples.iter().copied().map(rounded).collect();
        let lead = span(DIM, format!("  Samples, {}: ", about.join(", ")));
        page.paragraph(lead, &samples.join(" "));
    }
}

fn labelled(label: &str, cells: impl Iterator<Item = Span>) -> Vec<Span> {
    std::iter::once(span(DIM, label)).chain(cells).collect()
}
