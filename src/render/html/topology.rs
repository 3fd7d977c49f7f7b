//! A picture of each host: memory above, GPUs in a row, peers below, and a share on every link.

use maud::{Html, html};

use super::tone;
use crate::catalog::{Crowd, Direction, Pattern, Ways};
use crate::render::grid::{Entry, Grid, Mark, WIDEST, worse_first};
use crate::render::words::{self, count, percent};
use crate::report::{Cell, Gpu, Inventory, NvLinkRemote, Position, Report, Unit};

/// The width for each GPU, and the top of each level, in pixels.
const PITCH: usize = 128;
const GPU_TOP: usize = 104;
const GPU_BOTTOM: usize = 150;
const PEERS_TOP: usize = 218;

/// An NVLink rack. Of more hosts, only those with a finding get a picture.
const MOST_PICTURES: usize = 18;

pub(super) fn pictures(report: &Report, tests: &[Grid]) -> Html {
    let inventory = &report.inventory;
    let find = |wanted: &dyn Fn(Pattern) -> bool| {
        let mut fitting = tests.iter().filter(|t| t.pattern.is_some_and(wanted));
        fitting.find(|test| test.curves().is_empty())
    };
    let host = |direction| find(&|p| p == Pattern::Host(direction, Ways::One, Crowd::Alone));
    let is_peer = |test: &&Grid| matches!(test.pattern, Some(Pattern::Peer(_, Ways::One)));
    let peers = tests
        .iter()
        .filter(is_peer)
        .filter(|t| t.curves().is_empty());
    let links = Links {
        inventory,
        memory: find(&|pattern| pattern == Pattern::LocalCopy),
        to_gpu: host(Direction::ToDevice),
        to_host: host(Direction::ToHost),
        // The first of the tests that cover the most pairs.
        peers: peers.rev().max_by_key(|test| test.entries.len()),
    };
    let is_measured = links
        .memory
        .or(links.to_gpu)
        .or(links.to_host)
        .or(links.peers)
        .is_some();
    let mut hosts = Vec::from_iter(
        words::gpus_by_host(inventory)
            .into_iter()
            .zip(words::machines(inventory)),
    );
    let is_cut = hosts.len() > MOST_PICTURES;
    if is_cut {
        let faulty = words::faulty_hosts(report);
        let host = |gpus: &[usize]| Some(inventory.gpus.get(*gpus.first()?)?.host);
        hosts.retain(|((_, gpus), _)| host(gpus).is_some_and(|it| faulty.contains(&it)));
        hosts.truncate(MOST_PICTURES);
    }
    html! {
        @if is_cut { @for kind in words::kinds_of_machines(inventory) { p { (kind) } } }
        .pictures {
            @for ((_, gpus), caption) in &hosts {
                figure {
                    figcaption { (caption) }
                    @if is_measured { @for gpus in gpus.chunks(WIDEST) { (links.picture(gpus)) } }
                }
            }
        }
        @if is_measured && !hosts.is_empty() {
            p.soft {
                "Percentages are shares of each link's ceiling; where that is unknown, the bandwidth is in GB/s. "
                "↓ is to the GPU, ↑ to the host, and an arc is a direct NVLink. "
                "Towards a switch or bus, it is the median over the GPU's peers. "
                "! is low, ? inconclusive, c cache."
            }
        }
    }
}

/// A GPU's left edge in the picture, its number, and the GPU.
type Placed<'a> = (usize, usize, &'a Gpu);

/// The test that speaks for each kind of link.
struct Links<'a> {
    inventory: &'a Inventory,
    memory: Option<&'a Grid<'a>>,
    to_gpu: Option<&'a Grid<'a>>,
    to_host: Option<&'a Grid<'a>>,
    peers: Option<&'a Grid<'a>>,
}

fn entry<'a>(test: Option<&Grid<'a>>, row: usize, column: usize) -> Option<Entry<'a>> {
    test?.entries.get(&Position { row, column }).copied()
}

fn worst<'a>(entries: [Option<Entry<'a>>; 2]) -> Option<Entry<'a>> {
    let entries = entries.into_iter().flatten();
    entries.min_by(|&a, &b| worse_first(Unit::GigabytesPerSecond, a, b))
}

/// The share of the ceiling, or else the result.
fn share(entry: Entry, scale: f64) -> String {
    match entry.cell().and_then(Cell::share) {
        Some(share) => percent(share) + entry.mark().map_or("", Mark::sign),
        None => entry.text(scale),
    }
}

impl Links<'_> {
    fn picture(&self, indices: &[usize]) -> Html {
        let gpus = indices.iter().enumerate();
        let gpus: Vec<Placed> = gpus
            .filter_map(|(slot, &i)| Some((slot * PITCH, i, self.inventory.gpus.get(i)?)))
            .collect();
        let width = PITCH * gpus.len();
        let (peers, height) = self
            .direct_links(&gpus)
            .unwrap_or_else(|| self.shared_links(&gpus));
        html! {
            svg role="img" aria-label="Topology" width=(width) viewBox={ "0 0 " (width) " " (height) } {
                @for near in gpus.chunk_by(|a, b| a.2.numa_node == b.2.numa_node) {
                    @if let Some(&(left, _, gpu)) = near.first() {
                        @let name = gpu.numa_node.map_or("Host".into(), |node| format!("Host, NUMA {node}"));
                        (bar(left, 2, PITCH * near.len(), &name))
                    }
                }
                (peers)
                @for &(left, index, gpu) in &gpus { (self.gpu(left, index, gpu)) }
            }
        }
    }

    /// A GPU with its memory and its link to the host.
    fn gpu(&self, left: usize, index: usize, gpu: &Gpu) -> Html {
        let [memory, down, up] =
            [self.memory, self.to_gpu, self.to_host].map(|t| entry(t, 0, index));
        let loaded = gpu
            .readings
            .iter()
            .rev()
            .filter(|reading| reading.under_load);
        let link = match gpu.c2c_rate {
            Some(_) => Some("C2C".into()),
            None => loaded
                .filter_map(|r| r.pcie)
                .next()
                .map(|link| link.to_string()),
        };
        html! {
            path.(worst([down, up]).map_or("", tone)) d={ "M" (left + 30) " 30V" (GPU_TOP) } {}
            text.soft.start x=(left + 38) y="54" { (link.unwrap_or_default()) }
            @for (entry, arrow, y) in [(down, "↓ ", 71), (up, "↑ ", 88)] {
                @if let Some(entry) = entry {
                    text.start.(tone(entry)) x=(left + 38) y=(y) { (arrow) (share(entry, 1.0)) }
                }
            }
            rect.(memory.map_or("", tone)) x=(left + 4) y=(GPU_TOP) width=(PITCH - 8) height=(GPU_BOTTOM - GPU_TOP) rx="5" {}
            text x=(left + PITCH / 2) y=(GPU_TOP + 19) font-weight="700" { "GPU " (index) }
            @if let Some(entry) = memory {
                text x=(left + PITCH / 2) y=(GPU_TOP + 36) { "memory " (share(entry, 2.0)) }
            }
        }
    }

    /// An arc for each pair with NVLinks of its own, if there is any; and the picture's height.
    fn direct_links(&self, gpus: &[Placed]) -> Option<(Html, usize)> {
        let is_direct = |one: usize, other: usize| {
            let links = self.inventory.nvlinks_towards(one, other);
            links
                .iter()
                .any(|link| matches!(link.remote, Some(NvLinkRemote::Gpu(_))))
        };
        let pairs = gpus
            .iter()
            .flat_map(|one| gpus.iter().map(move |other| (one, other)));
        let pairs: Vec<_> = pairs
            .filter(|(a, b)| a.0 < b.0 && is_direct(a.1, b.1))
            .collect();
        let depth = |left: usize, right: usize| 26 * (right - left) / PITCH;
        let deepest = pairs.iter().map(|(a, b)| depth(a.0, b.0)).max()?;
        let arc = |(&(left, one, _), &(right, other, _)): (&Placed, &Placed)| {
            let entry = worst([entry(self.peers, one, other), entry(self.peers, other, one)]);
            let (middle, depth) = ((left + right + PITCH) / 2, depth(left, right));
            let (from, to, pull) = (left + PITCH / 2, right + PITCH / 2, GPU_BOTTOM + 2 * depth);
            let course = format!("M{from} {GPU_BOTTOM}Q{middle} {pull} {to} {GPU_BOTTOM}");
            let label = entry.map_or_default(|entry| share(entry, 1.0));
            let tone = entry.map_or("", tone);
            (
                html! { path.(tone) d=(course) {} },
                html! { text.halo.(tone) x=(middle) y=(GPU_BOTTOM + depth + 4) { (label) } },
            )
        };
        let (arcs, labels): (Vec<_>, Vec<_>) = pairs.into_iter().map(arc).unzip();
        let arcs = html! { @for part in arcs.iter().chain(&labels) { (part) } };
        Some((arcs, GPU_BOTTOM + deepest + 12))
    }

    /// Each GPU's link to the switch or bus. It shows the median peer, since the worst would
    /// spread one GPU's fault over all the others.
    fn shared_links(&self, gpus: &[Placed]) -> (Html, usize) {
        let Some(peers) = self.peers else {
            return (html! {}, GPU_BOTTOM + 2);
        };
        let mut links = gpus.iter().flat_map(|gpu| gpu.2.active_nvlinks());
        let has_switch = links.any(|link| link.remote == Some(NvLinkRemote::Switch));
        let link = |&(left, row, gpu): &Placed| {
            let of_row = Position { row, column: 0 }..=Position {
                row,
                column: usize::MAX,
            };
            let mut entries: Vec<Entry> = peers.entries.range(of_row).map(|e| *e.1).collect();
            entries.sort_by(|&a, &b| worse_first(peers.test.unit, a, b));
            let median = *entries.get(entries.len() / 2)?;
            let mark = entries.first()?.mark().filter(|mark| mark.is_bad());
            let alike = entries.iter().filter(|e| e.mark() == mark).count();
            let nvlinks = gpu.active_nvlinks().count();
            Some(html! {
                path.(tone(median)) d={ "M" (left + 30) " " (GPU_BOTTOM) "V" (PEERS_TOP) } {}
                @if nvlinks > 0 { text.soft.start x=(left + 38) y=(GPU_BOTTOM + 21) { (count(nvlinks, "NVLink")) } }
                text.start.(tone(median)) x=(left + 38) y=(GPU_BOTTOM + 38) { (share(median, 1.0)) }
                @if let Some(mark) = mark {
                    text.soft.start x=(left + 38) y=(GPU_BOTTOM + 55) {
                        (alike) " of " (entries.len()) " " (mark.word(peers.test.unit))
                    }
                }
            })
        };
        let name = if has_switch {
            "NVLink switches"
        } else {
            "Peers"
        };
        let markup = html! {
            @for link in gpus.iter().filter_map(link) { (link) }
            (bar(0, PEERS_TOP, PITCH * gpus.len(), name))
        };
        (markup, PEERS_TOP + 30)
    }
}

fn bar(left: usize, top: usize, width: usize, name: &str) -> Html {
    html! {
        rect x=(left + 4) y=(top) width=(width.saturating_sub(8)) height="28" rx="5" {}
        text x=(left + width / 2) y=(top + 18) { (name) }
    }
}
