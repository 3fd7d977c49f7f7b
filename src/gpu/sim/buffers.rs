//! Who holds which memory, and the driver's rules for sharing it.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use super::contents::{Contents, Data};
use super::error::{Outcome, ensure, refusal};
use super::hardware::Hardware;
use super::route::Site;
use super::spec::mebibytes;
use crate::gpu::{BufferId, ErrorKind, FreeMemory, GpuError, Handle, Reach, Span, unavailable};

/// Device memory that a context takes for itself.
const CONTEXT_BYTES: u64 = 512 << 20;

/// The GPUs to which one without NVSwitch can be connected at a time.
const MOST_PEERS: usize = 8;

/// A GPU, and the process that drives it.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub gpu: usize,
    pub process: usize,
}

struct Allocation {
    owner: Caller,
    bytes: u64,
    reach: Reach,
    body: Body,
    /// The memory that it takes up. A multicast object takes none.
    memory: Option<Memory>,
    /// The GPUs that have it as a buffer, once for each.
    holders: Vec<usize>,
}

enum Body {
    Memory(Site, Contents),
    /// Each GPU that has joined, with the allocation that it has bound.
    Multicast {
        members: usize,
        joined: BTreeMap<usize, Option<usize>>,
    },
}

/// A span, as the memory behind it.
#[derive(Clone, Debug)]
pub struct Region {
    pub span: Span,
    pub is_multicast: bool,
    pub allocations: SmallVec<usize, 1>,
    pub sites: SmallVec<Site, 1>,
}

impl Region {
    pub fn overlaps(&self, other: &Self) -> bool {
        let (one, two) = (self.span, other.span);
        one.offset < two.offset + two.bytes
            && two.offset < one.offset + one.bytes
            && (self.allocations.iter()).any(|id| other.allocations.contains(id))
    }
}

#[derive(Default)]
pub struct Buffers {
    allocations: BTreeMap<usize, Allocation>,
    /// For each GPU, the allocations behind its buffers.
    names: BTreeMap<usize, BTreeMap<BufferId, usize>>,
    made: usize,
    /// The bytes in use in each memory.
    used: BTreeMap<Memory, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Memory {
    OfGpu(usize),
    OfHost(usize),
}

impl Buffers {
    pub fn free_memory(&self, hardware: &Hardware, gpu: usize) -> FreeMemory {
        let board = &hardware.boards[gpu];
        let used = |memory| self.used.get(&memory).copied().unwrap_or(0);
        let device = mebibytes(board.gpu.occupied_mib) + CONTEXT_BYTES + used(Memory::OfGpu(gpu));
        let host = used(Memory::OfHost(hardware.host(gpu)));
        let device_total = mebibytes(board.memory.mib);
        let host_total = mebibytes(hardware.spec.host.memory_mib);
        FreeMemory {
            device_free: device_total.saturating_sub(device),
            device_total,
            host_free: host_total.saturating_sub(host),
            host_total,
        }
    }

    pub fn allocate(
        &mut self,
        hardware: &Hardware,
        owner: Caller,
        buffer: BufferId,
        bytes: u64,
        site: Site,
        reach: Reach,
    ) -> Outcome<()> {
        let free = self.free_memory(hardware, owner.gpu);
        let free = match site {
            Site::Gpu(_) => free.device_free,
            Site::Host { .. } => free.host_free,
        };
        if bytes > free {
            let message = format!("out of memory: {bytes} bytes wanted, {free} free");
            return Err(GpuError::new(ErrorKind::OutOfMemory, message));
        }
        let body = Body::Memory(site, Contents::of(Data::Junk, bytes));
        self.create(hardware, owner, buffer, bytes, reach, body)
    }

    /// Takes device memory that has no buffer, for the rest of the run.
    pub fn occupy(&mut self, gpu: usize, bytes: u64) {
        *self.used.entry(Memory::OfGpu(gpu)).or_default() += bytes;
    }

    pub fn create_multicast(
        &mut self,
        hardware: &Hardware,
        owner: Caller,
        buffer: BufferId,
        bytes: u64,
        members: u32,
        reach: Reach,
    ) -> Outcome<()> {
        check_multicast(hardware, owner.gpu)?;
        ensure(members > 0, "a multicast object needs members")?;
        let body = Body::Multicast {
            members: members as usize,
            joined: BTreeMap::from([(owner.gpu, None)]),
        };
        self.create(hardware, owner, buffer, bytes, reach, body)
    }

    fn create(
        &mut self,
        hardware: &Hardware,
        owner: Caller,
        buffer: BufferId,
        bytes: u64,
        reach: Reach,
        body: Body,
    ) -> Outcome<()> {
        ensure(bytes > 0, "a buffer cannot be empty")?;
        self.check_unused(owner.gpu, buffer)?;
        check_fabric(hardware, owner.gpu, reach)?;
        self.made += 1;
        self.names
            .entry(owner.gpu)
            .or_default()
            .insert(buffer, self.made);
        let memory = match body {
            Body::Memory(Site::Gpu(gpu), _) => Some(Memory::OfGpu(gpu)),
            Body::Memory(Site::Host { .. }, _) => Some(Memory::OfHost(hardware.host(owner.gpu))),
            Body::Multicast { .. } => None,
        };
        if let Some(memory) = memory {
            *self.used.entry(memory).or_default() += bytes;
        }
        let allocation = Allocation {
            memory,
            owner,
            bytes,
            reach,
            body,
            holders: vec![owner.gpu],
        };
        self.allocations.insert(self.made, allocation);
        Ok(())
    }

    fn check_unused(&self, gpu: usize, buffer: BufferId) -> Outcome<()> {
        let unused = self.id_of(gpu, buffer).is_none();
        ensure(unused, "the buffer's number is already in use")
    }

    fn id_of(&self, gpu: usize, buffer: BufferId) -> Option<usize> {
        self.names.get(&gpu)?.get(&buffer).copied()
    }

    fn find(&self, gpu: usize, buffer: BufferId) -> Outcome<(usize, &Allocation)> {
        let id = self.id_of(gpu, buffer);
        id.and_then(|id| Some((id, self.allocations.get(&id)?)))
            .ok_or_else(|| refusal(&format!("buffer {} is unknown or freed", buffer.0)))
    }

    pub fn export(&self, gpu: usize, buffer: BufferId) -> Outcome<Handle> {
        let (id, allocation) = self.find(gpu, buffer)?;
        let on_host = matches!(allocation.body, Body::Memory(Site::Host { .. }, _));
        let own = allocation.owner.gpu == gpu && !on_host;
        ensure(own, "only a GPU's own device memory can be exported")?;
        Ok(Handle {
            reach: allocation.reach,
            bytes: allocation.bytes,
            token: id.to_le_bytes().to_vec(),
        })
    }

    /// Imports memory, or `joins` a multicast object.
    pub fn import(
        &mut self,
        hardware: &Hardware,
        caller: Caller,
        buffer: BufferId,
        handle: &Handle,
        joins: bool,
    ) -> Outcome<()> {
        let gpu = caller.gpu;
        self.check_unused(gpu, buffer)?;
        let id = (handle.token.as_slice().try_into()).map_or(0, usize::from_le_bytes);
        let invalid = || refusal("the handle is invalid, or its memory is freed");
        let owner = (self.allocations.get(&id))
            .filter(|found| (found.reach, found.bytes) == (handle.reach, handle.bytes))
            .ok_or_else(invalid)?
            .owner;
        check_reach(hardware, caller, owner, handle.reach)?;
        self.check_connection(hardware, gpu, owner.gpu)?;
        self.check_connection(hardware, owner.gpu, gpu)?;
        let allocation = self.allocations.get_mut(&id).ok_or_else(invalid)?;
        match (&mut allocation.body, joins) {
            (Body::Memory(..), false) => {}
            (Body::Multicast { members, joined }, true) => {
                check_multicast(hardware, gpu)?;
                ensure(!joined.contains_key(&gpu), "the GPU has already joined")?;
                ensure(joined.len() < *members, "the multicast object is full")?;
                joined.insert(gpu, None);
            }
            _ => return Err(refusal("the handle names another kind of object")),
        }
        allocation.holders.push(gpu);
        self.names.entry(gpu).or_default().insert(buffer, id);
        Ok(())
    }

    /// An import takes up a connection at both ends, which the opposite direction shares.
    fn check_connection(&self, hardware: &Hardware, gpu: usize, new_peer: usize) -> Outcome<()> {
        if hardware.on_nvswitch(gpu) {
            return Ok(());
        }
        let mut peers = BTreeSet::from([new_peer]);
        for (_, allocation) in self.holdings(gpu) {
            if allocation.owner.gpu == gpu {
                peers.extend(allocation.holders.iter().filter(|&&holder| holder != gpu));
            } else {
                peers.insert(allocation.owner.gpu);
            }
        }
        if peers.len() > MOST_PEERS {
            return Err(unavailable(format!(
                "GPU {gpu} has too many peers (CUDA error 711)"
            )));
        }
        Ok(())
    }

    pub fn bind(&mut self, gpu: usize, buffer: BufferId, memory: BufferId) -> Outcome<()> {
        let (id, object) = self.find(gpu, buffer)?;
        let (backing_id, backing) = self.find(gpu, memory)?;
        let own = matches!(backing.body, Body::Memory(site, _) if site == Site::Gpu(gpu));
        ensure(own, "only a GPU's own device memory can be bound")?;
        ensure(backing.bytes >= object.bytes, "the memory is too small")?;
        let shareable = backing.reach != Reach::Process;
        ensure(shareable, "multicast needs shareable memory")?;
        let body = self.allocations.get_mut(&id).map(|object| &mut object.body);
        let Some(Body::Multicast { members, joined }) = body else {
            return Err(refusal("the buffer is not a multicast object"));
        };
        ensure(
            joined.len() == *members,
            "binding waits for ever until all GPUs have joined",
        )?;
        let bound = joined.entry(gpu).or_default();
        ensure(bound.is_none(), "the GPU has already bound its memory")?;
        *bound = Some(backing_id);
        Ok(())
    }

    /// `is_gone` tells the GPUs that can no longer give up their imports.
    pub fn check_unneeded(
        &self,
        gpu: usize,
        buffer: BufferId,
        is_gone: impl Fn(usize) -> bool,
    ) -> Outcome<()> {
        let (id, allocation) = self.find(gpu, buffer)?;
        if allocation.owner.gpu == gpu && matches!(allocation.body, Body::Memory(..)) {
            let mut importers = allocation.holders.iter().filter(|&&holder| holder != gpu);
            let unshared = importers.all(|&holder| is_gone(holder));
            ensure(unshared, "the memory is freed while another GPU imports it")?;
            let bound = self.holdings(gpu).any(|(_, other)| {
                matches!(&other.body, Body::Multicast { joined, .. } if joined.get(&gpu) == Some(&Some(id)))
            });
            ensure(
                !bound,
                "the memory is freed while it backs a multicast object",
            )?;
        }
        Ok(())
    }

    /// Memory lasts until its last holder lets go.
    pub fn release(&mut self, gpu: usize, buffer: BufferId) {
        if let Some(id) = self
            .names
            .get_mut(&gpu)
            .and_then(|names| names.remove(&buffer))
            && let Some(allocation) = self.allocations.get_mut(&id)
        {
            if let Some(place) = allocation.holders.iter().position(|&holder| holder == gpu) {
                allocation.holders.remove(place);
            }
            if let Body::Multicast { joined, .. } = &mut allocation.body {
                joined.insert(gpu, None);
            }
            if allocation.holders.is_empty() {
                if let Some(used) = allocation.memory.and_then(|it| self.used.get_mut(&it)) {
                    *used -= allocation.bytes;
                }
                self.allocations.remove(&id);
            }
        }
    }

    fn holdings(&self, gpu: usize) -> impl Iterator<Item = (BufferId, &Allocation)> {
        let names = self.names.get(&gpu).into_iter().flatten();
        names.filter_map(|(&buffer, id)| Some((buffer, self.allocations.get(id)?)))
    }

    pub fn held_by(&self, gpu: usize) -> Vec<BufferId> {
        self.holdings(gpu).map(|(buffer, _)| buffer).collect()
    }

    pub fn release_all(&mut self, gpu: usize) {
        for buffer in self.held_by(gpu) {
            self.release(gpu, buffer);
        }
    }

    pub fn region(&self, gpu: usize, span: Span) -> Outcome<Region> {
        let (id, allocation) = self.find(gpu, span.buffer)?;
        ensure(span.bytes > 0, "the span is empty")?;
        let end = span.offset.checked_add(span.bytes);
        let inside = end.is_some_and(|end| end <= allocation.bytes);
        ensure(inside, "the span is out of its buffer's range")?;
        let (allocations, sites) = match &allocation.body {
            Body::Memory(site, _) => ([id].into(), [*site].into()),
            Body::Multicast { members, joined } => {
                let bound = SmallVec::from_iter(joined.values().flatten().copied());
                ensure(
                    bound.len() == *members,
                    "not every GPU has bound the multicast object",
                )?;
                (bound, joined.keys().map(|&gpu| Site::Gpu(gpu)).collect())
            }
        };
        Ok(Region {
            span,
            is_multicast: matches!(allocation.body, Body::Multicast { .. }),
            allocations,
            sites,
        })
    }

    pub fn read(&self, id: usize, span: Span) -> Contents {
        match self.allocations.get(&id).map(|found| &found.body) {
            Some(Body::Memory(_, contents)) => contents.read(span.offset, span.bytes),
            _ => Contents::of(Data::Junk, span.bytes),
        }
    }

    pub fn write(&mut self, id: usize, offset: u64, part: &Contents) {
        let body = self.allocations.get_mut(&id).map(|found| &mut found.body);
        if let Some(Body::Memory(_, contents)) = body {
            contents.write(offset, part);
        }
    }
}

fn check_reach(hardware: &Hardware, importer: Caller, owner: Caller, reach: Reach) -> Outcome<()> {
    let (gpu, peer) = (importer.gpu, owner.gpu);
    let same_host = hardware.host(gpu) == hardware.host(peer);
    let same_process = same_host && importer.process == owner.process;
    match reach {
        Reach::Process => ensure(same_process, "the handle belongs to another process"),
        Reach::Host => ensure(same_host, "the handle belongs to another host"),
        Reach::Fabric => check_fabric(hardware, gpu, reach),
    }?;
    let cut_off = || unavailable(format!("GPU {gpu} has no peer access to GPU {peer}"));
    hardware.reaches(gpu, peer).ok_or_else(cut_off)
}

fn check_fabric(hardware: &Hardware, gpu: usize, reach: Reach) -> Outcome<()> {
    match (reach, hardware.fabric_obstacle(gpu)) {
        (Reach::Fabric, Some(obstacle)) => Err(unavailable(obstacle)),
        _ => Ok(()),
    }
}

fn check_multicast(hardware: &Hardware, gpu: usize) -> Outcome<()> {
    let unsupported = || unavailable("multicast is not supported");
    hardware.has_multicast(gpu).ok_or_else(unsupported)
}
