//! Curves over buffer size, with their ceilings.

use maud::{Html, html};

use super::tone;
use crate::render::grid::{Entry, Grid};
use crate::render::words::{count, rounded, share, size};
use crate::report::{Cell, Inventory, Position, size_in_words};

/// The edges of the plot within a picture of 500 by 260.
const LEFT: f64 = 52.0;
const RIGHT: f64 = 476.0;
const TOP: f64 = 26.0;
const BOTTOM: f64 = 236.0;

pub(super) fn curves(inventory: &Inventory, grid: &Grid) -> Html {
    let (curves, hidden) = grid.chief_curves(false);
    let heights = grid.test.cells.iter();
    let highest = heights.map(|cell| cell.value.max(cell.ceiling.unwrap_or(0.0)));
    let highest = highest.fold(0.0, f64::max);
    html! {
        .pictures {
            @for (at, curve) in &curves {
                figure {
                    figcaption { (grid.place(inventory, *at)) }
                    (chart(grid, *at, curve, highest))
                    ol { @for knee in grid.knees(*at) { li { (knee) } } }
                    (table(grid, curve))
                }
            }
        }
        p.soft { @for mark in grid.all_marks() { (mark.sign()) ": " (mark.word(grid.test.unit)) ". " } }
        @if hidden > 0 { p.soft { "The JSON and CSV hold " (count(hidden, "more curve")) "." } }
    }
}

/// The step of 1, 2 or 5 times a power of ten that reaches `highest` in at most five.
fn step(highest: f64) -> f64 {
    let least = highest.max(1e-6) / 5.0;
    let power = 10f64.powf(least.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
    steps.find(|&step| step >= least).unwrap_or(10.0 * power)
}

fn chart(grid: &Grid, at: Position, curve: &[&Cell], highest: f64) -> Html {
    let exponent = |cell: &&Cell| (cell.size.unwrap_or(1).max(1) as f64).log2();
    let first = curve.first().map_or(0.0, exponent);
    let last = curve.last().map_or(0.0, exponent);
    let x = |exponent: f64| {
        (LEFT + (RIGHT - LEFT) * (exponent - first) / (last - first).max(1.0)).round()
    };
    let step = step(highest);
    let lines = (highest / step).ceil().clamp(1.0, 5.0);
    let y = |value: f64| (BOTTOM - (BOTTOM - TOP) * value / (step * lines)).round();
    let line = |value: fn(&Cell) -> Option<f64>| {
        let point = |cell| Some(format!("{} {}", x(exponent(cell)), y(value(cell)?)));
        let points: Vec<String> = curve.iter().filter_map(point).collect();
        (!points.is_empty()).then(|| format!("M{}", points.join("L")))
    };
    let ticks = first.ceil() as u32..=(last as u32).min(63);
    let ticks = ticks.step_by(((last - first) / 6.0).ceil().max(1.0) as usize);
    html! {
        svg role="img" aria-label="Chart over buffer size" width="500" viewBox="0 0 500 260" {
            text.soft.end x=(LEFT - 6.0) y="11" { (grid.test.unit.symbol()) }
            @for value in (0..=lines as u32).map(|line| f64::from(line) * step) {
                path.grid d={ "M" (LEFT) " " (y(value)) "H" (RIGHT) } {}
                text.soft.end x=(LEFT - 6.0) y=(y(value) + 4.0) { (value as f32) }
            }
            @for tick in ticks {
                text.soft x=(x(tick.into())) y=(BOTTOM + 18.0) { (size_in_words(1 << tick)) }
            }
            @if let Some(ceiling) = curve.iter().rev().find_map(|cell| cell.ceiling) {
                path.ceiling d=[line(|cell| cell.ceiling)] {}
                text.end x=(RIGHT) y=(y(ceiling) - 6.0) { "ceiling " (rounded(ceiling)) }
            }
            @for (index, knee) in grid.knees(at).enumerate() {
                @let x = x((knee.after.size.max(1) as f64).log2());
                path.knee d={ "M" (x) " 14V" (BOTTOM) } {}
                text x=(x) y="11" { (index + 1) }
            }
            path d=[line(|cell| Some(cell.value))] {}
            @for cell in curve {
                @let (entry, x, y) = (Entry::Measured(cell), x(exponent(cell)), y(cell.value));
                circle cx=(x) cy=(y) r="3" { title { (size(cell)) ": " (entry.text(1.0)) } }
                @if let Some(mark) = entry.mark() {
                    text.(tone(entry)) x=(x) y=(y - 7.0) { (mark.sign()) }
                }
            }
        }
    }
}

fn table(grid: &Grid, curve: &[&Cell]) -> Html {
    html! {
        details {
            summary { "Results" }
            table {
                tr { th { "size" } th { (grid.test.unit.symbol()) } th { "of the ceiling" } }
                @for cell in curve {
                    @let entry = Entry::Measured(cell);
                    tr {
                        th { (size(cell)) }
                        td.(tone(entry)) { (entry.text(1.0)) }
                        td { (share(cell)) }
                        td { @if let Some(mark) = entry.mark() { (mark.word(grid.test.unit)) } }
                    }
                }
            }
        }
    }
}
