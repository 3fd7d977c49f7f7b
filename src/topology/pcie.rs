//! What each hop of a PCIe path does, and what it should do.

use std::collections::BTreeMap;

use super::link::{Basis, Link, LinkKind};
use super::siblings::{Siblings, exceeds};
use crate::data::LIMITS;
use crate::report::{Expected, Gpu, PcieHop, PcieLink, Reading};

/// The fraction of the line rate that is left after each packet's header, framing and CRC.
fn efficiency(payload: u32) -> f64 {
    f64::from(payload) / (f64::from(payload) + 24.0)
}

fn payload(gpu: &Gpu) -> u32 {
    let smallest = LIMITS.pcie.kernel_payload;
    let read = (gpu.pcie.max_payload_bytes).filter(|&bytes| bytes >= smallest);
    read.unwrap_or(LIMITS.pcie.usual_payload)
}

/// The share of a link's rate that kernels can reach, since their packets are smaller.
pub fn kernel_share(gpu: &Gpu) -> f64 {
    efficiency(LIMITS.pcie.kernel_payload) / efficiency(payload(gpu))
}

fn rate(link: PcieLink, payload: u32) -> f64 {
    let gigabits = match link.generation {
        0..=1 => 2.0,
        2 => 4.0,
        3..=5 => f64::from(1 << link.generation) * 128.0 / 130.0,
        _ => 64.0 * 242.0 / 256.0,
    };
    gigabits * f64::from(link.lanes) / 8.0 * efficiency(payload)
}

pub fn usual_rate(link: PcieLink) -> f64 {
    rate(link, LIMITS.pcie.usual_payload)
}

#[derive(Clone, Debug)]
pub struct Hop<'a> {
    /// Absent where the bridges are hidden or emulated.
    pub ends: Option<&'a PcieHop>,
    pub runs: PcieLink,
    pub should: PcieLink,
    /// Why there should be more lanes, and why a later generation.
    pub narrow: Option<Basis>,
    pub slow: Option<Basis>,
    /// `runs` was read under load.
    pub loaded: bool,
    /// The most that the hop is known to be able to do.
    pub can: PcieLink,
    /// Only the GPU's name or the operator speaks for it.
    pub assumed: bool,
    payload: u32,
}

impl Hop<'_> {
    pub fn is_among(&self, hops: &[Hop]) -> bool {
        let same = |ends: &PcieHop, hop: &Hop| hop.ends.is_some_and(|it| it.device == ends.device);
        (self.ends).is_some_and(|ends| hops.iter().any(|hop| same(ends, hop)))
    }

    pub fn link(&self) -> Link {
        let (should, runs) = (self.should, self.runs);
        let kind = LinkKind::Pcie { should, runs };
        Link::new(rate(should, self.payload), kind, self.assumed)
    }

    pub fn running_rate(&self) -> f64 {
        rate(self.runs, self.payload)
    }

    /// Whether it has less than any board of modules is built with.
    pub fn is_implausible(&self) -> bool {
        let least = LIMITS.pcie.least_plausible;
        self.should.lanes < least.lanes || self.should.generation < least.generation
    }

    /// Raises what the hop should do to `link`, wherever that is more.
    fn expect(&mut self, link: PcieLink, basis: Basis) {
        if link.lanes > self.should.lanes {
            (self.should.lanes, self.narrow) = (link.lanes, Some(basis));
        }
        if link.generation > self.should.generation {
            (self.should.generation, self.slow) = (link.generation, Some(basis));
        }
    }

    /// The operator's word replaces every other expectation, upwards or downwards.
    /// `binds` is false for a hop that trades lanes for speed, and so limits nothing.
    fn declare(&mut self, expected: &Expected, binds: bool) {
        let limit = |declared: u32, should: u32| {
            if binds {
                declared
            } else {
                declared.min(should)
            }
        };
        let mut wanted = self.runs;
        if let Some(lanes) = expected.pcie_lanes {
            wanted.lanes = limit(lanes, self.should.lanes);
            (self.should.lanes, self.narrow) = (self.runs.lanes, None);
        }
        if let Some(generation) = expected.pcie_generation {
            wanted.generation = limit(generation, self.should.generation);
            (self.should.generation, self.slow) = (self.runs.generation, None);
        }
        self.expect(wanted, Basis::Declared);
    }
}

pub fn narrowest<'a, 'b>(hops: impl IntoIterator<Item = &'b Hop<'a>>) -> Option<&'b Hop<'a>> {
    let order = |hop: &Hop| (hop.link().rate, hop.running_rate());
    let narrower = |best, hop| if order(hop) < order(best) { hop } else { best };
    hops.into_iter().reduce(narrower)
}

/// For GPUs of which neither the model nor the link is known: the x16 link that the best of them
/// fills. Nothing more can be expected of such a GPU, and less gets no ceiling at all.
pub(super) fn filled_by_best(siblings: &Siblings) -> Option<Link> {
    let best = siblings.best(|index, _| siblings.seen.host.get(&index).copied())?;
    let (oldest, fastest) = (LIMITS.pcie.least_plausible.generation, LIMITS.pcie.fastest);
    let mut links = (oldest..=fastest.generation).map(|generation| {
        let (should, runs) = (
            PcieLink {
                generation,
                ..fastest
            },
            PcieLink {
                generation,
                ..fastest
            },
        );
        Link::new(usual_rate(runs), LinkKind::Pcie { should, runs }, true)
    });
    links.find(|link| best >= link.rate * LIMITS.pcie.filled && !exceeds(Some(best), link.rate))
}

/// The path of each sibling, from the GPU upwards, as far as it can be seen.
pub(super) fn paths<'a>(siblings: &Siblings<'a, '_>) -> Vec<Vec<Hop<'a>>> {
    let expected = &siblings.report.settings.expected;
    let listed = siblings.product.and_then(|it| it.pcie);
    let path = |&(index, gpu): &(usize, &'a Gpu)| {
        // A VM's bridges are emulated, and their values made up.
        let visible = match siblings.in_vm(gpu) {
            true => &[],
            false => gpu.pcie.path.as_slice(),
        };
        let best = siblings.seen.host.get(&index).copied();
        let own = own_hop(gpu, visible.first(), listed, expected, best);
        let upper = (visible.iter().enumerate().skip(1))
            .filter_map(|(depth, ends)| upper_hop(gpu, depth, ends, best));
        own.map_or_default(|own| [own].into_iter().chain(upper).collect())
    };
    let mut paths: Vec<Vec<Hop>> = siblings.members.iter().map(path).collect();
    let mut by_host: BTreeMap<usize, Vec<&mut Vec<Hop>>> = BTreeMap::new();
    for (&(index, gpu), path) in siblings.members.iter().zip(&mut paths) {
        if path.first().is_some_and(|own| !own.assumed) {
            // Some switches report slow links inside them, so only a result confirms an uplink's.
            let confirmed = if siblings.seen.host.contains_key(&index) {
                path.len()
            } else {
                1
            };
            let unlikely = path
                .iter_mut()
                .take(confirmed)
                .filter(|it| it.ends.is_some() && it.loaded && it.is_implausible());
            if let Some(listed) = listed.filter(|_| siblings.is_board()) {
                unlikely.for_each(|hop| hop.expect(listed, Basis::Product));
            }
            by_host.entry(gpu.host).or_default().push(path);
        }
    }
    for mut on_host in by_host.into_values() {
        expect_alike(&mut on_host, siblings.is_board());
        for path in on_host {
            let mut own_rate = f64::INFINITY;
            for hop in path.iter_mut() {
                hop.declare(expected, hop.running_rate() < own_rate);
                own_rate = own_rate.min(hop.link().rate);
            }
        }
    }
    paths
}

/// Holds the paths of one host's siblings against the best of them.
fn expect_alike(paths: &mut [&mut Vec<Hop>], is_board: bool) {
    let best = |hops: &mut dyn Iterator<Item = &Hop>| {
        let best = hops.max_by(|a, b| a.running_rate().total_cmp(&b.running_rate()));
        best.map(|hop| (hop.runs, hop.running_rate()))
    };
    let own = best(&mut paths.iter().filter_map(|path| path.first()));
    let whole = best(&mut paths.iter().filter_map(|path| narrowest(path.iter())));
    for (depth, hop) in paths
        .iter_mut()
        .flat_map(|path| path.iter_mut().enumerate())
    {
        let Some((link, rate)) = (if depth == 0 { own } else { whole }) else {
            continue;
        };
        // A card's slot may be lesser by design, unless all that can be seen says that it is not.
        let slot_unknown = depth == 0 && hop.ends.is_none_or(|ends| ends.port_max.is_none());
        let could = hop.can.lanes >= link.lanes && hop.can.generation >= link.generation;
        if hop.link().rate < rate && (is_board || (slot_unknown && could)) {
            hop.expect(link, Basis::Siblings);
        }
    }
}

fn own_hop<'a>(
    gpu: &Gpu,
    ends: Option<&'a PcieHop>,
    listed: Option<PcieLink>,
    expected: &Expected,
    best: Option<f64>,
) -> Option<Hop<'a>> {
    let pcie = &gpu.pcie;
    let port = ends.and_then(|ends| ends.port_max).filter(is_real);
    let device = pcie.gpu_max.or(ends.and_then(|ends| ends.device_max));
    let sensor = |reading: &Reading| (reading.pcie).or(*reading.pcie_hops.first().unwrap_or(&None));
    let limits = least([device, pcie.slot_max, port]);
    let Some(mut can) = limits.or_else(|| read(gpu, sensor, true)) else {
        let link = PcieLink {
            generation: (expected.pcie_generation).or(listed.map(|link| link.generation))?,
            lanes: expected.pcie_lanes.or(listed.map(|link| link.lanes))?,
        };
        return Some(Hop {
            assumed: true,
            ..hop(gpu, None, link, |_| None, None)
        });
    };
    // Some cards wire fewer lanes than their chip reports.
    can.lanes = can.lanes.min(listed.map_or(u32::MAX, |link| link.lanes));
    let mut hop = hop(gpu, ends, can, sensor, best);
    // Without the port's own word, missing lanes may be the slot's design.
    let known = PcieLink {
        generation: port.or(pcie.slot_max).map_or(0, |_| can.generation),
        lanes: port.map_or(0, |_| can.lanes),
    };
    hop.expect(known, Basis::Capability);
    Some(hop)
}

fn upper_hop<'a>(gpu: &Gpu, depth: usize, ends: &'a PcieHop, best: Option<f64>) -> Option<Hop<'a>> {
    let sensor = |reading: &Reading| reading.pcie_hops.get(depth).copied().flatten();
    let both = ends.device_max.and(ends.port_max);
    let can = both.and(least([ends.device_max, ends.port_max]));
    let can = can.or_else(|| read(gpu, sensor, true))?;
    let mut hop = hop(gpu, Some(ends), can, sensor, best);
    hop.expect(can, Basis::Capability);
    // The links inside some switches report speeds that mean nothing.
    (!exceeds(best, hop.link().rate)).then_some(hop)
}

fn hop<'a>(
    gpu: &Gpu,
    ends: Option<&'a PcieHop>,
    can: PcieLink,
    sensor: impl Fn(&Reading) -> Option<PcieLink>,
    best: Option<f64>,
) -> Hop<'a> {
    let payload = payload(gpu);
    let believable = |link: &PcieLink| !exceeds(best, rate(*link, payload));
    let loaded = read(gpu, &sensor, true).filter(believable);
    // At rest a link slows down, but seldom sheds lanes.
    let at_rest = read(gpu, &sensor, false).map(|link| PcieLink {
        lanes: link.lanes,
        ..can
    });
    let runs = loaded.or(at_rest.filter(believable)).unwrap_or(can);
    Hop {
        ends,
        runs,
        should: runs,
        narrow: None,
        slow: None,
        loaded: loaded.is_some(),
        can,
        assumed: false,
        payload,
    }
}

/// The best reading, because a link takes a moment to wake.
fn read(
    gpu: &Gpu,
    sensor: impl Fn(&Reading) -> Option<PcieLink>,
    under_load: bool,
) -> Option<PcieLink> {
    let readings = gpu.readings.iter().filter(|it| it.under_load == under_load);
    let links = readings.filter_map(sensor).filter(is_real);
    links.max_by_key(|link| (link.lanes, link.generation))
}

fn least<const N: usize>(limits: [Option<PcieLink>; N]) -> Option<PcieLink> {
    let both = |one: PcieLink, other: PcieLink| PcieLink {
        generation: one.generation.min(other.generation),
        lanes: one.lanes.min(other.lanes),
    };
    limits.into_iter().flatten().filter(is_real).reduce(both)
}

fn is_real(link: &PcieLink) -> bool {
    link.generation > 0 && (1..=32).contains(&link.lanes)
}
