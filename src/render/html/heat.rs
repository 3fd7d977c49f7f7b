//! A matrix as a shaded table or, where that would be too wide, as a picture.

use maud::{Html, html};

use super::tone;
use crate::render::grid::{Entry, Grid, Mark, WIDEST};
use crate::render::words::{group, percent, rounded, spread};
use crate::report::{Cell, Inventory, Position, Unit};

/// The side of a cell in the picture, and the room for the GPUs' numbers, in pixels.
const SIDE: usize = 13;
const MARGIN: usize = 28;

/// With more, the picture could not be read.
const MOST_GPUS: usize = 144;

pub(super) fn map(inventory: &Inventory, grid: &Grid) -> Html {
    let gpus = grid.gpus();
    let mut summary = vec![grid.digest()];
    let signs = grid.marks().into_iter().map(|(mark, positions)| {
        let number = positions.len();
        format!("{number} {} ({})", mark.word(grid.test.unit), mark.sign())
    });
    summary.extend(signs);
    summary.retain(|part| !part.is_empty());
    let shader = Shader::new(grid);
    html! {
        @if gpus.len() > WIDEST {
            @if gpus.len() <= MOST_GPUS { (picture(inventory, grid, &shader, &gpus)) }
        } @else if grid.entries.len() > 1 {
            .scroll { (table(grid, &shader, &gpus)) }
        }
        p { (summary.join("; ")) }
        @if gpus.len() > WIDEST {
            .scroll { table.words {
                @for (at, entry) in grid.worst() {
                    tr { th { (grid.place(inventory, at)) } td { (entry.text(1.0)) } }
                }
            } }
        }
    }
}

/// Shades cells from 0 to 10 against the best of their matrix, so that differences show.
struct Shader {
    best: f64,
    unit: Unit,
}

impl Shader {
    fn new(grid: &Grid) -> Self {
        let unit = grid.test.unit;
        let pick = if unit == Unit::Nanoseconds {
            f64::min
        } else {
            f64::max
        };
        let best = grid.cells().map(|cell| cell.value).reduce(pick);
        Self {
            best: best.unwrap_or_default(),
            unit,
        }
    }

    fn shade(&self, cell: &Cell) -> u8 {
        let fraction = match self.unit {
            Unit::GigabytesPerSecond => cell.value / self.best,
            Unit::Nanoseconds => self.best / cell.value,
        };
        (fraction * 10.0).round() as u8
    }
}

fn table(grid: &Grid, shader: &Shader, gpus: &[usize]) -> Html {
    let is_square = grid.is_square();
    let cell = |entry: Option<&Entry>| match entry {
        None => html! { td.soft { "–" } },
        Some(&entry) => html! {
            @let cell = entry.cell();
            td.heat.(tone(entry))
                style={ "--shade:" (cell.map_or(0, |cell| shader.shade(cell))) }
                title=[cell.and_then(|cell| cell.spread).map(spread)] {
                (entry.text(1.0))
                @if let Some(share) = cell.and_then(Cell::share) { small { (percent(share)) } }
                @for (name, value) in cell.map_or_default(|cell| grid.beside(cell)) {
                    @if is_square { small { (name) " " (rounded(value)) } }
                }
            }
        },
    };
    html! {
        table {
            tr { th { (grid.test.unit.symbol()) } @for gpu in gpus { th { "GPU " (gpu) } } }
            @if is_square {
                @for &row in gpus {
                    tr {
                        th { "GPU " (row) }
                        @for &column in gpus { (cell(grid.entries.get(&Position { row, column }))) }
                    }
                }
            } @else {
                tr { th {} @for entry in grid.entries.values() { (cell(Some(entry))) } }
                @for (name, values) in grid.rows_beside() {
                    tr { th { (name) } @for value in values { td { (value.map_or_default(rounded)) } } }
                }
            }
        }
    }
}

/// Cells of one shade share a path, which keeps 72 by 72 small. Marked cells carry their sign.
fn picture(inventory: &Inventory, grid: &Grid, shader: &Shader, gpus: &[usize]) -> Html {
    let offset = |gpu: usize| MARGIN + SIDE * gpus.partition_point(|&other| other < gpu);
    let corner = |at: Position| match grid.ends(at) {
        (Some(row), Some(column)) => (offset(column), offset(row)),
        (gpu, _) => (offset(gpu.unwrap_or(0)), MARGIN),
    };
    let unmarked = grid.cells().filter(|cell| Mark::of(cell).is_none());
    let shades = group(unmarked.map(|cell| {
        let ((x, y), side) = (corner(cell.position()), SIDE - 1);
        (
            shader.shade(cell),
            format!("M{x} {y}h{side}v{side}h-{side}z"),
        )
    }));
    let is_square = grid.is_square();
    let width = MARGIN + SIDE * gpus.len() + 4;
    let height = if is_square { width } else { MARGIN + SIDE + 4 };
    html! {
        figure {
            svg role="img" aria-label="Heat map" width=(width) viewBox={ "0 0 " (width) " " (height) } {
                @for &gpu in gpus.iter().step_by(4) {
                    text.soft x=(offset(gpu) + SIDE / 2) y=(MARGIN - 6) { (gpu) }
                    @if is_square { text.soft.end x=(MARGIN - 6) y=(offset(gpu) + SIDE - 2) { (gpu) } }
                }
                @for (shade, squares) in shades {
                    path.heat style={ "--shade:" (shade) } d=(squares.concat()) {}
                }
                @for (&at, &entry) in &grid.entries {
                    @if let (Some(mark), (x, y)) = (entry.mark(), corner(at)) {
                        g {
                            title { (grid.place(inventory, at)) ": " (entry.text(1.0)) }
                            rect.(tone(entry)) x=(x) y=(y) width=(SIDE - 1) height=(SIDE - 1) {}
                            text x=(x + SIDE / 2) y=(y + SIDE - 3) font-size="10" { (mark.sign()[..1]) }
                        }
                    }
                }
            }
            figcaption { "A stronger shade is a better result. The worst cells are listed below." }
        }
    }
}
