//! How busy other programs keep the host's CPUs.

use std::collections::BTreeMap;

use super::files::Dir;

/// The threads of other processes that are running, or waiting for a CPU, at this moment.
pub fn other_runnable_threads(root: &Dir) -> Option<u32> {
    let load = root.text("proc/loadavg")?;
    let (runnable, _) = load.split(' ').nth(3)?.split_once('/')?;
    // The reader itself runs, so a count of 0 is a sandbox's placeholder.
    let runnable = runnable.parse::<u32>().ok().filter(|&count| count > 0)?;
    let is_runnable = |thread: &&String| {
        let status = root.text(format!("proc/self/task/{thread}/stat"));
        // The state follows the thread's name, which may hold any character.
        status.is_some_and(|line| {
            line.rsplit(") ")
                .next()
                .is_some_and(|it| it.starts_with('R'))
        })
    };
    let own = root
        .names("proc/self/task")
        .iter()
        .filter(is_runnable)
        .count();
    Some(runnable.saturating_sub(own.max(1) as u32))
}

/// The time that the threads of a process spend ready to run, but without a CPU.
pub struct CpuWait {
    threads: Dir,
    /// Each thread's total at the last look, in nanoseconds.
    seen: BTreeMap<String, u64>,
}

impl CpuWait {
    pub fn of(root: &Dir, process: u32) -> Self {
        Self {
            threads: root.dir(format!("proc/{process}/task")),
            seen: BTreeMap::new(),
        }
    }

    /// The most seconds that one thread has waited since the last call.
    pub fn longest(&mut self) -> Option<f64> {
        let total = |thread: String| {
            let times = self.threads.text(format!("{thread}/schedstat"))?;
            Some((thread, times.split(' ').nth(1)?.parse().ok()?))
        };
        let now = BTreeMap::from_iter(self.threads.names("").into_iter().filter_map(total));
        let before = std::mem::replace(&mut self.seen, now);
        let growth = |(thread, total): (&String, &u64)| {
            total.saturating_sub(before.get(thread).copied().unwrap_or(0))
        };
        Some(self.seen.iter().map(growth).max()? as f64 / 1e9)
    }
}

#[cfg(test)]
mod tests {
    use super::super::files::FakeRoot;
    use super::*;

    #[test]
    fn our_own_running_threads_do_not_count() {
        let fake = FakeRoot::new(&[
            ("proc/loadavg", "3.10 2.00 1.00 7/900 4242"),
            ("proc/self/task/10/stat", "10 (linkgauge) R 1 10"),
            ("proc/self/task/11/stat", "11 (a) R (b) S 1 10"),
            ("proc/self/task/12/stat", "12 (worker) R 1 10"),
        ]);
        assert_eq!(other_runnable_threads(&fake.root), Some(5));
    }

    #[test]
    fn the_wait_for_a_cpu_is_that_of_the_worst_thread_since_the_last_look() {
        let fake = FakeRoot::new(&[
            ("proc/7/task/7/schedstat", "900 3000000000 12"),
            ("proc/7/task/8/schedstat", "900 1000000000 12"),
        ]);
        let mut wait = CpuWait::of(&fake.root, 7);
        assert_eq!(wait.longest(), Some(3.0));
        std::fs::write(
            fake.root.path("proc/7/task/8/schedstat"),
            "950 1500000000 13",
        )
        .unwrap();
        assert_eq!(wait.longest(), Some(0.5));
        assert_eq!(CpuWait::of(&fake.root, 9).longest(), None);
    }

    #[test]
    fn a_sandbox_that_counts_nothing_is_unknown() {
        for (load, expected) in [
            ("0.00 0.00 0.00 0/0 0", None),
            ("0.00 0.00", None),
            ("0.00 0.00 0.00 1/80 9", Some(0)),
        ] {
            let fake = FakeRoot::new(&[("proc/loadavg", load)]);
            assert_eq!(other_runnable_threads(&fake.root), expected, "{load}");
        }
    }
}
