//! Host buffers, on the wanted NUMA node and on huge pages where the system gives them.

use std::ffi::c_void;
use std::hint::black_box;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use super::files::Dir;
use super::free_memory::{NodeMemory, free_memory};
use super::numa;
use super::pages::{huge_share, node_shares};
use crate::report::{HostPages, Placement, size_in_words};

/// A huge page on x86, and the piece of work that a thread takes at a time.
const CHUNK: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
/// More threads than this only queue for the kernel's locks.
const MOST_POPULATING_THREADS: usize = 16;
/// Long enough that starting the threads does not count.
const READING_TIME: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum BufferError {
    #[error("cannot get {} of host memory: {why}", size_in_words(*bytes))]
    OutOfMemory { bytes: u64, why: String },
    #[error("{bytes} bytes at {offset} lie outside the host buffer")]
    OutOfRange { offset: u64, bytes: u64 },
}

/// Memory with every page present. Addresses are kept as numbers, so that it can move between
/// threads.
#[derive(Debug)]
pub struct HostMemory {
    /// Includes inaccessible margins, which keep the kernel from merging it with a neighbour.
    /// `None` for borrowed memory.
    reserved: Option<Range<usize>>,
    /// Whole chunks.
    usable: Range<usize>,
    bytes: u64,
}

impl HostMemory {
    pub fn map(bytes: u64, placement: Placement) -> Result<Self, BufferError> {
        let memory =
            Self::reserve(bytes, length_for(bytes)?).map_err(|error| refusal(bytes, error))?;
        let pages = match placement.small_pages {
            true => Advice::LinuxNoHugepage,
            false => Advice::LinuxHugepage,
        };
        for advice in [pages, Advice::LinuxDontFork] {
            // SAFETY: the range is ours, and neither advice changes its contents.
            let _ = unsafe { mm::madvise(memory.as_ptr().cast(), memory.usable.len(), advice) };
        }
        // Containers often deny `mbind`. Touching the pages from the node's CPUs works there too.
        let cpus = placement.numa_node.map(|node| {
            numa::prefer(node, Some(&memory.usable));
            numa::cpus_of(&Dir::root(), node)
        });
        memory.populate(&cpus.unwrap_or_default());
        if let Some(node) = placement.numa_node {
            memory.move_to(node);
        }
        Ok(memory)
    }

    /// A preference takes pages from another node rather than evict the wanted node's page cache.
    /// Binding would evict it, but may call the OOM killer. Moving pages evicts it, or just fails.
    fn move_to(&self, node: u32) {
        let root = Dir::root();
        let Some(memory) = NodeMemory::of(&root, node).filter(|_| numa::has_choice(&root)) else {
            return;
        };
        let shares = node_shares(&root, &self.usable);
        let elsewhere = shares.iter().filter(|it| it.node != node);
        let share: f64 = elsewhere.map(|it| it.share).sum();
        let bytes = (share * self.usable.len() as f64) as u64;
        // Beyond what is available, the kernel would swap out other programs.
        if (1..=memory.available()).contains(&bytes) {
            numa::move_pages(node, &self.usable);
        }
    }

    /// Has `lend` allocate from the wanted node. The size of the pages is the lender's choice.
    ///
    /// # Safety
    /// `lend` must give that many bytes of whole pages, which last as long as the result is used.
    pub unsafe fn borrow<E: From<BufferError> + Send + Sync>(
        bytes: u64,
        placement: Placement,
        lend: impl Fn(usize) -> Result<*mut c_void, E> + Sync,
    ) -> Result<Self, E> {
        // The lender's pages cannot be moved afterwards, so a buffer of ours evicts the cache first.
        let memory = (placement.numa_node).and_then(|node| NodeMemory::of(&Dir::root(), node));
        if memory.is_some_and(|memory| memory.must_evict_for(bytes)) {
            drop(Self::map(bytes, placement));
        }
        let (length, lent) = (length_for(bytes)?, OnceLock::new());
        let cpus = (placement.numa_node).map(|node| numa::cpus_of(&Dir::root(), node));
        on_threads(&cpus.unwrap_or_default(), 1, || {
            if let Some(node) = placement.numa_node {
                numa::prefer(node, None);
            }
            lent.get_or_init(|| lend(length).map(|start| start as usize));
        });
        let start = (lent.into_inner()).ok_or_else(|| refusal(bytes, "no thread ran"))??;
        Ok(Self {
            reserved: None,
            usable: start..start + length,
            bytes,
        })
    }

    pub fn is_borrowed(&self) -> bool {
        self.reserved.is_none()
    }

    fn reserve(bytes: u64, length: usize) -> rustix::io::Result<Self> {
        // Huge pages are 512 MiB on Arm kernels with 64 KiB pages.
        let huge_page = Dir::root().number("sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let alignment = huge_page.unwrap_or(CHUNK).max(CHUNK);
        let span = length + alignment + CHUNK;
        let (nowhere, closed) = (ptr::null_mut(), ProtFlags::empty());
        // SAFETY: a new mapping, at an address that the kernel picks.
        let base =
            unsafe { mm::mmap_anonymous(nowhere, span, closed, MapFlags::PRIVATE) }? as usize;
        let start = (base + 1).next_multiple_of(alignment);
        let memory = Self {
            reserved: Some(base..base + span),
            usable: start..start + length,
            bytes,
        };
        let open = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range lies within the mapping just made.
        unsafe { mm::mprotect(memory.as_ptr().cast(), length, open) }?;
        Ok(memory)
    }

    fn populate(&self, cpus: &[usize]) {
        let next = AtomicUsize::new(0);
        let chunks = self.usable.len() / CHUNK;
        on_threads(
            cpus,
            chunks.div_ceil(4).min(MOST_POPULATING_THREADS),
            || {
                while let Some(chunk) = self
                    .usable
                    .clone()
                    .step_by(CHUNK)
                    .nth(next.fetch_add(1, Relaxed))
                {
                    for page in (chunk..chunk + CHUNK).step_by(SMALLEST_PAGE) {
                        // SAFETY: the page is ours and writable, and no other thread has this chunk.
                        unsafe { (page as *mut u8).write_volatile(0) };
                    }
                }
            },
        );
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.usable.start as *mut u8
    }

    pub fn len(&self) -> u64 {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Where the pages really are.
    pub fn pages(&self) -> HostPages {
        let root = Dir::root();
        HostPages {
            nodes: node_shares(&root, &self.usable),
            huge_share: huge_share(&root, &self.usable).filter(|_| !self.is_borrowed()),
        }
    }

    /// The addresses of a part of the buffer, widened to whole cache lines.
    fn lines(&self, offset: u64, bytes: u64) -> Result<Range<usize>, BufferError> {
        let end = offset.checked_add(bytes).filter(|&end| end <= self.bytes);
        let end = end.ok_or(BufferError::OutOfRange { offset, bytes })?;
        let first = offset as usize / CACHE_LINE * CACHE_LINE;
        let end = (end as usize).next_multiple_of(CACHE_LINE);
        Ok(self.usable.start + first..self.usable.start + end)
    }

    /// Drops a part of the buffer from every CPU's caches.
    pub fn evict_from_cpus(&self, offset: u64, bytes: u64) -> Result<(), BufferError> {
        // Unlike `clflush`, these flushes do not wait for each other.
        #[cfg(target_arch = "x86_64")]
        let has_clflushopt = std::arch::x86_64::__cpuid_count(7, 0).ebx & (1 << 23) != 0;
        for line in self.lines(offset, bytes)?.step_by(CACHE_LINE) {
            // SAFETY: the line is mapped, flushing it leaves its contents alone, and the CPU has
            // the instruction.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                match has_clflushopt {
                    true => std::arch::asm!("clflushopt [{}]", in(reg) line, options(nostack)),
                    false => std::arch::asm!("clflush [{}]", in(reg) line, options(nostack)),
                }
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!("dc civac, {}", in(reg) line, options(nostack));
            }
        }
        // SAFETY: a barrier, which only waits for the flushes.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mfence", options(nostack));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("dsb sy", options(nostack));
        }
        Ok(())
    }

    /// The GB/s at which `cpus`, or else this thread's, read a part of the buffer over and over.
    /// That is the memory's rate only if the part is far larger than their caches.
    pub fn read_rate(&self, offset: u64, bytes: u64, cpus: &[usize]) -> Result<f64, BufferError> {
        let part = self.lines(offset, bytes)?;
        let chunks = part.len().div_ceil(CHUNK).max(1);
        let (next, read) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let started = Instant::now();
        on_threads(cpus, chunks, || {
            loop {
                let start = part.start + next.fetch_add(1, Relaxed) % chunks * CHUNK;
                let length = CHUNK.min(part.end - start);
                // SAFETY: aligned, mapped and initialised. Any value that a GPU leaves is valid.
                let words = unsafe { slice::from_raw_parts(start as *const u64, length / 8) };
                black_box(words.iter().fold(0, |all, word| all ^ word));
                read.fetch_add(length, Relaxed);
                if started.elapsed() >= READING_TIME {
                    break;
                }
            }
        });
        Ok(read.into_inner() as f64 / started.elapsed().as_secs_f64() / 1e9)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some(reserved) = &self.reserved {
            // SAFETY: the mapping is ours, and nothing borrows it any more.
            let _ = unsafe { mm::munmap(reserved.start as *mut c_void, reserved.len()) };
        }
    }
}

/// The whole chunks that hold `bytes`, if that much is free.
fn length_for(bytes: u64) -> Result<usize, BufferError> {
    match free_memory() {
        (free, _) if bytes > free => Err(refusal(bytes, size_in_words(free) + " is free")),
        _ => Ok((bytes as usize).max(1).next_multiple_of(CHUNK)),
    }
}

fn refusal(bytes: u64, why: impl ToString) -> BufferError {
    let why = why.to_string();
    BufferError::OutOfMemory { bytes, why }
}

/// Runs `work` on up to `most` threads at once, on `cpus` or else wherever this thread may run.
fn on_threads(cpus: &[usize], most: usize, work: impl Fn() + Sync) {
    let available = match cpus.len() {
        0 => thread::available_parallelism().map_or(1, usize::from),
        count => count,
    };
    let moved = || {
        numa::move_thread_to(cpus);
        work();
    };
    thread::scope(|scope| {
        let spawn = |_: &usize| thread::Builder::new().spawn_scoped(scope, moved).is_ok();
        // A limit on processes may leave us none.
        if (0..available.min(most)).take_while(spawn).count() == 0 {
            work();
        }
    });
}

#[cfg(test)]
mod tests {
    use super::super::files::amount;
    use super::super::pages::lines_about;
    use super::*;
    use crate::report::MIB;

    #[test]
    fn every_page_is_present_whatever_the_placement() {
        for (numa_node, small_pages) in [
            (None, false),
            (Some(0), true),
            (Some(900), false),
            (Some(u32::MAX), true),
        ] {
            let memory = HostMemory::map(
                19 * MIB + 1,
                Placement {
                    numa_node,
                    small_pages,
                },
            )
            .unwrap();
            assert_eq!(
                (memory.len(), memory.as_ptr() as usize % CHUNK),
                (19 * MIB + 1, 0)
            );
            let root = Dir::root();
            let lines: Vec<_> = lines_about(&root, "proc/self/smaps", &memory.usable).collect();
            let details = lines.join("\n");
            assert_eq!(amount(&details, "Rss"), Some(20 * MIB));
            assert!(
                details.contains(" dc "),
                "a fork would inherit it: {details}"
            );
            if small_pages {
                assert_eq!(memory.pages().huge_share, Some(0.0));
            }
        }
    }

    #[test]
    fn borrowed_memory_stays_with_its_lender() {
        let placement = Placement {
            numa_node: Some(0),
            small_pages: false,
        };
        let lender = HostMemory::map(4 * MIB, placement).unwrap();
        let lend = |length| {
            assert_eq!(length, lender.usable.len());
            Ok::<_, BufferError>(lender.as_ptr().cast())
        };
        // SAFETY: the lender has that many bytes, and lives longer.
        let borrowed = unsafe { HostMemory::borrow(3 * MIB, placement, lend) }.unwrap();
        assert_eq!(borrowed.pages().nodes, lender.pages().nodes);
        drop(borrowed);
        assert!(lender.read_rate(0, 4 * MIB, &[]).unwrap() > 0.0);
    }

    #[test]
    fn more_than_is_free_is_refused() {
        let error = HostMemory::map(u64::MAX, Placement::default()).unwrap_err();
        std::assert_matches!(error, BufferError::OutOfMemory { .. });
        assert!(error.to_string().contains("is free"), "{error}");
    }

    #[test]
    fn eviction_and_reading_stay_within_the_buffer() {
        let memory = HostMemory::map(4 * MIB, Placement::default()).unwrap();
        memory.evict_from_cpus(3, 4 * MIB - 3).unwrap();
        assert!(memory.read_rate(3, 4 * MIB - 3, &[]).unwrap() > 0.0);
        for (offset, bytes) in [(1, 4 * MIB), (u64::MAX, 2)] {
            assert!(memory.evict_from_cpus(offset, bytes).is_err());
            assert!(memory.read_rate(offset, bytes, &[]).is_err());
        }
    }
}
