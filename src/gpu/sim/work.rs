//! Copies and kernels: which the driver takes, how long they last, and what they leave behind.

use smallvec::SmallVec;

use super::buffers::{Buffers, Region};
use super::contents::{Contents, Data};
use super::error::{Outcome, ensure};
use super::fault::Kind;
use super::hardware::Hardware;
use super::route::{LAUNCH_SECONDS, Site, Trip, gigabytes};
use super::traffic::Route;
use crate::catalog::Engine;
use crate::gpu::{
    BufferId, Chain, ELEMENT_BYTES, HOPPER_KERNELS_CUDA_VERSION, NODE_BYTES, Op, Span, Tally,
    UNTIMED_HOPS,
};

/// An operation that the driver has accepted.
pub struct Work {
    op: Op,
    /// The op's spans, each source before its destination.
    regions: Vec<Region>,
    /// How many times in a row it runs. The luck is the mean of them all.
    repeats: u64,
    luck: Luck,
}

/// Noise, as factors near 1.
#[derive(Clone, Copy)]
pub struct Luck {
    pub duration: f64,
    /// For a copy to the device under opposing traffic.
    pub opposed: f64,
}

/// Each has an allocation, an offset and the new contents.
type Writes = SmallVec<(usize, u64, Contents), 1>;

/// What work leaves behind when it ends. It reads its inputs when it starts, so a race shows.
#[derive(Default)]
pub struct Effect {
    pub writes: Writes,
    pub tally: Tally,
}

fn chain_data(gpu: usize, chain: Chain) -> Data {
    Data::Chain {
        gpu,
        nodes: chain.nodes(),
        stride: chain.stride,
    }
}

impl Work {
    pub fn accept(
        hardware: &Hardware,
        buffers: &Buffers,
        gpu: usize,
        op: Op,
        luck: Luck,
    ) -> Outcome<Self> {
        let chip = &hardware.boards[gpu].gpu;
        let (spans, engine): (SmallVec<Span, 4>, _) = match op {
            Op::Copy {
                engine,
                transfer,
                sharers,
            } => {
                ensure(sharers > 0, "a copy counts among its own sharers")?;
                ([transfer.source, transfer.destination].into(), engine)
            }
            Op::SplitCopy(transfers) => {
                let spans = transfers
                    .iter()
                    .flat_map(|one| [one.source, one.destination]);
                (spans.collect(), Engine::Sm)
            }
            Op::Fill(span, _) | Op::Check(span, _) => ([span].into(), Engine::Sm),
            Op::LinkChain(chain) | Op::CheckChain(chain) => {
                ensure(chain.nodes() > 0, "the chain has no nodes")?;
                ([chain.span].into(), Engine::Sm)
            }
            Op::Chase {
                engine,
                chain,
                sm,
                start,
                ..
            } => {
                ensure(engine != Engine::Ce, "a copy engine cannot follow a chain")?;
                ensure(sm < chip.sm_count.0, "there is no such SM")?;
                ensure(start < chain.nodes(), "the chain has no such node")?;
                ([chain.span].into(), engine)
            }
            _ => (SmallVec::new(), Engine::Sm),
        };
        let mut regions = Vec::with_capacity(spans.len());
        for &span in &spans {
            let aligned = (span.offset | span.bytes).is_multiple_of(ELEMENT_BYTES);
            ensure(
                aligned || engine == Engine::Ce,
                "a kernel's span is misaligned",
            )?;
            ensure(span.bytes == spans[0].bytes, "the spans differ in length")?;
            regions.push(buffers.region(gpu, span)?);
        }
        let overlap = (regions.as_chunks().0.iter()).any(|[from, to]| from.overlaps(to));
        ensure(!overlap, "a copy's source and destination overlap")?;
        let multicast = regions.iter().filter(|region| region.is_multicast).count();
        let allowed = usize::from(engine == Engine::Sm && matches!(op, Op::Copy { .. }));
        ensure(
            multicast <= allowed,
            "only one side of an SM copy can be multicast",
        )?;
        if engine == Engine::Tma || multicast > 0 {
            ensure(chip.compute_capability.0 >= 9, "the kernel needs sm_90")?;
            let new_enough = hardware.spec.host.cuda_version >= HOPPER_KERNELS_CUDA_VERSION;
            ensure(new_enough, "the kernel needs a newer driver")?;
        }
        Ok(Self {
            op,
            regions,
            repeats: 1,
            luck,
        })
    }

    /// Whether `op` would do the same again, at the same rate.
    pub fn is_repeated_by(&self, op: Op) -> bool {
        let steady = match self.op {
            Op::Fill(..) | Op::SplitCopy(_) => true,
            // Each read of host memory has its own luck against opposing traffic.
            Op::Copy { .. } | Op::Check(..) => matches!(self.regions[0].sites[0], Site::Gpu(_)),
            _ => false,
        };
        steady && op == self.op
    }

    pub fn repeat(&mut self, luck: Luck) {
        self.repeats += 1;
        self.luck.duration += (luck.duration - self.luck.duration) / self.repeats as f64;
    }

    pub fn uses(&self, buffer: BufferId) -> bool {
        (self.regions.iter()).any(|region| region.span.buffer == buffer)
    }

    /// The flow's route, its amount of work and its effect.
    pub fn start(
        &self,
        hardware: &Hardware,
        buffers: &Buffers,
        gpu: usize,
        now: f64,
    ) -> (Route, f64, Effect) {
        let bytes = self.regions.first().map_or(0, |region| region.span.bytes);
        let sites =
            |index: Option<usize>| index.map_or(&[][..], |index| &self.regions[index].sites);
        let trip = |engine, source, destination| Trip {
            initiator: gpu,
            engine,
            sources: sites(source),
            destinations: sites(destination),
            bytes,
        };
        let route = |trip: Trip| hardware.route(&trip, self.luck.opposed, now);
        let timer = |nanoseconds: u64| Route {
            top_rate: 1.0 / (LAUNCH_SECONDS + nanoseconds as f64 * 1e-9),
            ..Route::default()
        };
        let memory = View {
            hardware,
            buffers,
            now,
        };
        let compare = |data, unit| memory.read(&self.regions[0], 0).compare(data, unit);
        let mut effect = Effect::default();
        let mut fill = |data| {
            let region = &self.regions[0];
            let contents = Contents::of(data, bytes);
            effect.writes = [(region.allocations[0], region.span.offset, contents)].into();
            route(trip(Engine::Sm, None, Some(0)))
        };
        let route = match self.op {
            Op::Copy { engine, .. } => {
                effect.writes = memory.copy(&self.regions, engine);
                route(trip(engine, Some(0), Some(1)))
            }
            Op::SplitCopy(_) => {
                let transfers = self.regions.chunks(2);
                effect.writes = transfers
                    .flat_map(|ends| memory.copy(ends, Engine::Sm))
                    .collect();
                let trips = [0, 2].map(|first| trip(Engine::Sm, Some(first), Some(first + 1)));
                hardware.split_route(trips.each_ref(), now)
            }
            Op::Fill(_, pattern) => fill(Data::FillPattern(pattern)),
            Op::LinkChain(chain) => fill(chain_data(gpu, chain)),
            Op::Check(_, pattern) => {
                effect.tally = compare(Data::FillPattern(pattern), ELEMENT_BYTES);
                effect.tally.count *= self.repeats;
                route(trip(Engine::Sm, Some(0), None))
            }
            Op::CheckChain(chain) => {
                effect.tally = compare(chain_data(gpu, chain), NODE_BYTES);
                effect.tally.first = effect.tally.first.map(|at| at - at % NODE_BYTES);
                route(trip(Engine::Sm, Some(0), None))
            }
            Op::Chase {
                engine,
                chain,
                cached,
                start,
                hops,
                ..
            } => {
                let hop = hardware.latency(&trip(engine, Some(0), None), cached, now);
                let hop = hop * self.luck.duration;
                let broken = compare(chain_data(gpu, chain), NODE_BYTES).first;
                effect.tally = Tally {
                    count: hops.into(),
                    first: broken.map(|_| start * NODE_BYTES),
                    nanoseconds: (hop * f64::from(hops)) as u64,
                };
                let all_hops = f64::from(hops) + f64::from(UNTIMED_HOPS);
                return (timer((hop * all_hops) as u64), 1.0, effect);
            }
            Op::Watch { nanoseconds } => {
                let lost = 1.0 - hardware.condition(gpu, now).time_share();
                effect.tally.count = (nanoseconds as f64 * lost) as u64;
                effect.tally.nanoseconds = nanoseconds;
                return (timer(nanoseconds), 1.0, effect);
            }
            Op::Gate { .. } | Op::Record { .. } | Op::After { .. } => {
                return (timer(0), 1.0, effect);
            }
        };
        let amount = gigabytes(bytes) * self.repeats as f64 * self.luck.duration;
        (route, amount, effect)
    }
}

/// Memory as the engines find it, faults included.
struct View<'a> {
    hardware: &'a Hardware,
    buffers: &'a Buffers,
    now: f64,
}

impl View<'_> {
    fn read(&self, region: &Region, member: usize) -> Contents {
        match region.sites[member] {
            Site::Gpu(owner) if self.hardware.condition(owner, self.now).lost => {
                Contents::of(Data::Junk, region.span.bytes)
            }
            _ => self.buffers.read(region.allocations[member], region.span),
        }
    }

    /// What a copy from the first region to the second writes.
    fn copy(&self, ends: &[Region], engine: Engine) -> Writes {
        let (source, destination) = (&ends[0], &ends[1]);
        let others = (1..source.sites.len()).map(|member| self.read(source, member));
        let sum = others.fold(self.read(source, 0), |sum, other| sum.plus(&other));
        let bytes = source.span.bytes;
        let deliver = |(&allocation, to): (&usize, &Site)| {
            let mut contents = sum.clone();
            let ends = source.sites.iter().chain([to]).map(|site| site.end());
            for (_, fault) in self.hardware.faults_at(ends) {
                if let Kind::Corrupt { offset, .. } = fault.kind
                    && let offset = offset.unwrap_or(bytes / 3)
                    && offset < bytes
                    && (source.sites.iter()).any(|from| fault.covers(from.end(), to.end(), engine))
                {
                    contents.write(offset, &Contents::of(Data::Junk, 1));
                }
            }
            (allocation, destination.span.offset, contents)
        };
        let members = destination.allocations.iter().zip(&destination.sites);
        members.map(deliver).collect()
    }
}
