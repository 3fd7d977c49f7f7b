//! Which tests a run was asked for, and which of them a matrix without a name is.

use std::sync::LazyLock;

use super::{Matrix, Session, Version};
use crate::catalog::{self, Pattern, TESTS, Test};

/// Every version gives the same test each index below this one.
const STABLE_INDICES: usize = 34;

/// A title without the parts in which versions differ.
fn essence(title: &str) -> String {
    let words = title.split_ascii_whitespace();
    let words =
        words.filter(|word| !["Read1", "Read2", "Write1", "Write2", "Total"].contains(word));
    (words.collect::<Vec<_>>().join(" ")).replace("memcpy local", "memcpy CE local")
}

impl Session {
    fn arguments(&self, short: &str, long: &str) -> Vec<&str> {
        let values = self
            .command
            .iter()
            .flat_map(|command| command.values(short, long));
        values.flatten().collect()
    }

    /// The tests that the command line names, by name or by an index below `indices`.
    fn asked_for(&self, indices: usize) -> Vec<&'static Test> {
        let named = self
            .arguments("-t", "--testcase")
            .into_iter()
            .filter(|word| !word.parse().is_ok_and(|index: usize| index >= indices))
            .filter_map(catalog::by_name_or_index);
        let prefixes = self.arguments("-p", "");
        let by_prefix =
            (TESTS.iter()).filter(|test| prefixes.iter().any(|it| test.name.starts_with(it)));
        named.chain(by_prefix).collect()
    }

    /// Whether the log shows fewer tests than its command asked for.
    pub(super) fn lacks_tests(&self, version: Option<Version>) -> bool {
        let shown = self.seen | self.named;
        let is_shown = |test: &Test| shown & (1 << test.index) != 0;
        let (mut named, prefixes) = (self.arguments("-t", "--testcase"), self.arguments("-p", ""));
        let unknown_by_name = Vec::from_iter(named.iter().filter_map(|it| self.unknown.get(*it)));
        let ended = self.unknown.values().filter(|&&has_ended| has_ended);
        let unknown_by_index = ended.count().saturating_sub(unknown_by_name.len());
        named.retain(|it| catalog::by_name_or_index(it).is_some());
        if self.command.as_ref().is_none_or(|it| it.ambiguous) || shown == 0 {
            false
        } else if unknown_by_name.contains(&&false) {
            true
        } else if !named.is_empty() {
            // Versions number their tests differently, so only the count is sure.
            let asked = named.into_iter().filter_map(catalog::by_name_or_index);
            let asked = asked.fold(0u128, |all, it| all | 1 << it.index);
            shown.count_ones() as usize + unknown_by_index < asked.count_ones() as usize
        } else if !prefixes.is_empty() {
            let matching = |prefix: &str| {
                Vec::from_iter(TESTS.iter().filter(|it| it.name.starts_with(prefix)))
            };
            let mut matching = prefixes.into_iter().map(matching);
            matching.any(|tests| !tests.is_empty() && !tests.into_iter().any(is_shown))
        } else {
            // The last test of a full run that no machine waives.
            let last = if version >= Some((0, 8)) {
                "device_local_copy"
            } else {
                "host_to_all_memcpy_sm"
            };
            let is_chosen = self
                .command
                .iter()
                .any(|it| it.values("-t", "--testcase").is_some());
            !is_chosen
                && !self.run.machine.has_ranks()
                && !catalog::by_name(last).is_some_and(is_shown)
        }
    }

    /// Several tests share most titles. The command line decides, or else the order of a full run.
    pub(super) fn guess(
        &mut self,
        title: &str,
        matrix: &Matrix,
        version: Option<Version>,
    ) -> Option<&'static Test> {
        static TITLES: LazyLock<Vec<String>> =
            LazyLock::new(|| TESTS.iter().map(|test| essence(&test.title())).collect());
        let essence = essence(title);
        let fits = |test: &&Test| {
            let square = matches!(test.shape(2), (2, 2));
            let looks_square = matrix.rows > 1 || matrix.at(0, 0).is_none();
            (title.is_empty() || TITLES.get(test.index) == Some(&essence))
                && (test.pattern == Pattern::Bisect || square == looks_square)
        };
        let first_new = |tests: &[&'static Test]| {
            let new = tests.iter().find(|test| self.seen & (1 << test.index) == 0);
            new.or(tests.first()).copied()
        };
        // Under another version's numbering, only a title confirms an index.
        let is_sure = !title.is_empty() || version == Some((0, 11));
        let indices = if is_sure { TESTS.len() } else { STABLE_INDICES };
        let asked: Vec<_> = self.asked_for(indices).into_iter().filter(fits).collect();
        if !asked.is_empty() || title.is_empty() {
            return first_new(&asked);
        }
        let mut alike: Vec<_> = TESTS.iter().filter(fits).collect();
        let ranked = self.run.machine.has_ranks();
        if alike.iter().any(|test| test.is_multinode() == ranked) {
            alike.retain(|test| test.is_multinode() == ranked);
        }
        let guess = first_new(&alike)?;
        if alike.len() > 1 {
            self.run.note(format!(
                "A matrix without a name is taken to be {}, though other tests share its title. \
                 If that is wrong, put `Running NAME.` above it.",
                guess.name
            ));
        }
        Some(guess)
    }
}
