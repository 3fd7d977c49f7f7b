//! Reading the kernel's small text files, below a root that tests can replace.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::report::{KIB, MIB};

/// A directory whose files may be missing or unreadable.
#[derive(Clone, Debug, PartialEq)]
pub struct Dir(pub PathBuf);

impl Dir {
    pub fn root() -> Self {
        Self("/".into())
    }

    /// An absolute `path` also counts from this directory.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path.as_ref().trim_prefix("/"))
    }

    pub fn dir(&self, path: impl AsRef<Path>) -> Self {
        Self(self.path(path))
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    /// The start of a file, trimmed. The kernel then generates no more of it than that.
    pub fn head(&self, path: impl AsRef<Path>, limit: u64) -> Option<String> {
        let path = Some(self.path(path)).filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        let mut file = File::open(path).ok()?.take(limit);
        file.read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        Some(text.trim_start_matches('\u{feff}').trim().to_owned())
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        self.head(path, MIB)
    }

    /// The lines of a long file, read only as far as they are wanted.
    pub fn lines(&self, path: &str) -> impl Iterator<Item = String> + use<> {
        let file = File::open(self.path(path)).into_iter();
        file.flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok))
            .map(String::from_utf8_lossy_owned)
    }

    pub fn number<T: FromStr>(&self, path: &str) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    /// The names in a directory, sorted.
    pub fn names(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(path))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// Likewise, but with `eth2` before `eth10`.
    pub fn numbered_names(&self, path: &str) -> Vec<String> {
        let mut names = self.names(path);
        names.sort_by_cached_key(|name| {
            let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
            (stem.to_owned(), name.len())
        });
        names
    }

    /// The last part of what a symbolic link points to.
    pub fn link_name(&self, path: &str) -> Option<String> {
        let target = self.path(path).read_link().ok()?;
        Some(target.file_name()?.to_str()?.to_owned())
    }
}

/// What follows `key` on its line, in files of `key: value` or `key value`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    const SEPARATORS: [char; 3] = [':', ' ', '\t'];
    text.lines().find_map(|line| {
        let value = line.strip_prefix(key)?.strip_prefix(SEPARATORS)?;
        Some(value.trim_start_matches(SEPARATORS).trim_end())
    })
}

/// A field that is a number. One in `kB` comes back in bytes.
pub fn amount(text: &str, key: &str) -> Option<u64> {
    let value = field(text, key)?;
    match value.strip_suffix(" kB") {
        Some(kibibytes) => kibibytes.parse::<u64>().ok()?.checked_mul(KIB),
        None => value.parse().ok(),
    }
}

/// The members of a list of CPUs or nodes, such as `0-3,8`.
pub fn members<T: From<u16>>(list: &str) -> Vec<T> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let numbers = list.split(',').filter_map(range).flatten();
    numbers.map(T::from).collect()
}

/// A made-up `/sys`, `/proc` and `/dev`.
#[cfg(test)]
pub struct FakeRoot {
    pub root: Dir,
    _directory: tempfile::TempDir,
}

#[cfg(test)]
impl FakeRoot {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let fake = Self {
            root: Dir(directory.path().into()),
            _directory: directory,
        };
        for (path, text) in files {
            fake.write(path, format!("{text}\n"));
        }
        fake
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::write(self.make_room_for(path), content).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        std::os::unix::fs::symlink(self.root.path(target), self.make_room_for(path)).unwrap();
    }

    fn make_room_for(&self, path: &str) -> PathBuf {
        let path = self.root.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_matches_whole() {
        let text = "MemFreeish: 1 kB\nMemFree:     2 kB\ninactive_file 3\nmodel name\t: A: B";
        assert_eq!(amount(text, "MemFree"), Some(2048));
        assert_eq!(amount(text, "inactive_file"), Some(3));
        assert_eq!(amount(text, "active_file"), None);
        assert_eq!(field(text, "model name"), Some("A: B"));
    }

    #[test]
    fn lists_expand() {
        assert_eq!(members::<u32>("0-2,8,10-11"), [0, 1, 2, 8, 10, 11]);
        for nothing in ["", "-1", "3-1", "0-99999999999"] {
            assert!(members::<u32>(nothing).is_empty(), "{nothing}");
        }
    }
}
