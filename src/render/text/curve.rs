//! One test over sizes: a sweep's bar chart, or a collective's table.

use std::collections::BTreeSet;

use super::{legend, marked, matrix, style};
use crate::render::grid::{Entry, Grid, LIST_LIMIT, Mark};
use crate::render::page::{BOLD, DIM, Page, Span, span};
use crate::render::words::{self, count, rounded, share, size};
use crate::report::{Cell, Position, Report};

const BAR_WIDTH: f64 = 36.0;

pub(super) fn show(page: &mut Page, report: &Report, grid: &Grid, verbose: bool) {
    matrix::heading(page, grid, None);
    let (curves, hidden) = grid.chief_curves(verbose);
    for (at, curve) in &curves {
        if grid.test.collective.is_some() {
            collective(page, curve, verbose);
        } else {
            page.line(format!("  {}", grid.place(&report.inventory, *at)));
            chart(page, grid, *at, curve);
        }
    }
    if hidden > 0 {
        let more = count(hidden, "more curve");
        page.line(format!("  and {more}; -v draws them all"));
    }
    legend(page, grid.all_marks(), grid.test.unit);
}

fn chart(page: &mut Page, grid: &Grid, at: Position, curve: &[&Cell]) {
    let longest = grid.test.cells.iter().map(|cell| cell.value);
    let longest = longest.fold(0.0, f64::max);
    let beside = curve.first().map(|cell| grid.beside(cell));
    let mut titles = vec!["size", grid.test.unit.symbol(), "", "ceiling", "spread"];
    titles.extend(beside.iter().flatten().map(|&(name, _)| name));
    let mut table = Vec::new();
    for &cell in curve {
        let mut row: Vec<Span> = vec![
            size(cell).into(),
            marked(Entry::Measured(cell), 1.0),
            span(style(Mark::of(cell)), bar(cell.value / longest)),
            share(cell).into(),
            cell.spread.map_or_default(words::spread).into(),
        ];
        row.extend(grid.beside(cell).iter().map(|b| rounded(b.1).into()));
        let knees = grid.knees(at).filter(|k| Some(k.after.size) == cell.size);
        row.extend(knees.map(|knee| span(BOLD, format!("< {}", knee.kind.name()))));
        table.push(row);
    }
    page.table(titled(&titles, table), |column| {
        column == 2 || column >= titles.len()
    });
    for knee in grid.knees(at) {
        page.paragraph(span(BOLD, "  Knee: "), &knee.to_string());
    }
}

/// A bar in eighths of a character.
fn bar(fraction: f64) -> String {
    let eighths = (fraction.clamp(0.0, 1.0) * BAR_WIDTH * 8.0).round() as usize;
    let tip = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
    "█".repeat(eighths / 8) + tip
}

/// Evenly spaced sizes up to the largest, with the fastest and the first few that are marked.
fn collective(page: &mut Page, curve: &[&Cell], verbose: bool) {
    let step = if verbose { 1 } else { curve.len().div_ceil(5) };
    let mut shown: BTreeSet<usize> = (0..curve.len()).rev().step_by(step.max(1)).collect();
    let cells = || curve.iter().enumerate();
    shown.extend(
        cells()
            .max_by(|a, b| a.1.value.total_cmp(&b.1.value))
            .map(|c| c.0),
    );
    let marked_cells = cells().filter(|(_, cell)| Mark::of(cell).is_some());
    shown.extend(marked_cells.take(LIST_LIMIT).map(|(index, _)| index));
    let titles = ["size", "time, us", "algbw", "busbw, GB/s ", "ceiling"];
    let mut table = Vec::new();
    for (_, &cell) in cells().filter(|(index, _)| shown.contains(index)) {
        let time = (cell.collective.as_ref()).map(|timed| timed.out_of_place.microseconds);
        table.push(vec![
            size(cell).into(),
            time.map_or_default(rounded).into(),
            cell.algbw.map_or_default(rounded).into(),
            marked(Entry::Measured(cell), 1.0),
            share(cell).into(),
        ]);
    }
    page.table(titled(&titles, table), |_| false);
    if shown.len() < curve.len() {
        let (shown, all) = (shown.len(), curve.len());
        page.line(span(DIM, format!("  {shown} of {all} sizes; -v shows all")));
    }
}

/// Puts the titles over the columns that hold anything.
fn titled(titles: &[&str], mut rows: Vec<Vec<Span>>) -> Vec<Vec<Span>> {
    let title = |(column, title): (usize, &&str)| {
        let mut cells = rows.iter().filter_map(|row| row.get(column));
        span(
            DIM,
            if cells.any(|cell| cell.width() > 0) {
                *title
            } else {
                ""
            },
        )
    };
    let titles = titles.iter().enumerate().map(title).collect();
    rows.insert(0, titles);
    rows
}
