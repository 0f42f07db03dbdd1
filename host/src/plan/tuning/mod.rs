//! The table that [`Algorithm::Auto`](crate::Algorithm::Auto) picks from, and its file.

#[doc(hidden)]
pub mod rules;

use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;
use std::{fmt, fs, io};

use rankfold_kernels::protocol::device_comm::MAX_WORLD;
use serde::Deserialize;

use super::Topology;
use crate::{Error, Result};
use rules::Rules;

const MAX_FILE_BYTES: u64 = 1 << 20;

static BUILT_IN: LazyLock<Tuning> =
    LazyLock::new(|| include_str!("built_in.json").parse().expect("a test reads it"));

/// Which algorithm suits which size, for some kinds of group. No choice changes a bit of a result.
///
/// `rankfold tune` writes one for your machine, and
/// [`CommunicatorBuilder::tuning`](crate::CommunicatorBuilder::tuning) uses it. A group that a
/// table does not cover takes the [default](Self::default), which is built in.
///
/// It prints as the JSON text that it parses from.
///
/// ```
/// use rankfold::{Communicator, Device, Tuning};
///
/// let text = Tuning::default().to_string(); // or the file that `rankfold tune` wrote
/// let ranks = Communicator::builder().tuning(text.parse()?).for_devices(&[Device::auto()?])?;
/// assert_eq!(ranks.len(), 1);
/// # Ok::<(), rankfold::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The first that covers a group holds.
    pub(crate) groups: Vec<Rules>,
}

#[derive(Deserialize)]
struct Header {
    rankfold_tuning: u32,
}

/// Version 2 added only what may be absent.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "rankfold_tuning")]
    _version: u32,
    groups: Vec<Rules>,
}

impl Tuning {
    /// The version of the text that this release writes. It reads every earlier one too.
    pub const FORMAT_VERSION: u32 = 2;

    /// Reads a table from a file of up to 1 MiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut text) = (path.as_ref(), Vec::new());
        let mut read = || {
            fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
            if text.len() as u64 > MAX_FILE_BYTES {
                return Err(io::Error::other("it is larger than 1 MiB"));
            }
            Ok(())
        };
        let table = read().map_err(|error| error.to_string()).and_then(|()| Self::parse(&text));
        table.map_err(|cause| Error::BadTuning { cause: format!("{}: {cause}", path.display()) })
    }

    pub(crate) fn rules(&self, topology: Topology) -> &Rules {
        let mut groups = self.groups.iter().chain(&BUILT_IN.groups);
        let found = groups.find(|rules| rules.scope.covers(topology));
        found.expect("the built-in table covers every group")
    }

    /// The same for equal tables, in every process.
    pub(crate) fn checksum(&self) -> u32 {
        crc32fast::hash(self.to_string().as_bytes())
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        // It follows a byte-order mark, as Windows' editors and shells write one.
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            return Err(format!("it is not {} text", encoding.name()));
        }
        let text = &*text;
        let describe = |error: serde_json::Error| error.to_string();
        let Header { rankfold_tuning: version } = serde_json::from_str(text).map_err(describe)?;
        if !(1..=Self::FORMAT_VERSION).contains(&version) {
            return Err(format!(
                "it has version {version}, but this release reads versions 1 and 2"
            ));
        }
        let File { groups, .. } = serde_json::from_str(text).map_err(describe)?;
        for [fewest, most] in groups.iter().map(|rules| rules.scope.ranks) {
            if !(1 <= fewest && fewest <= most && most <= MAX_WORLD) {
                return Err(format!("`ranks` is [{fewest}, {most}], but must rise within 1 to 64"));
            }
        }
        Ok(Self { groups })
    }
}

impl Default for Tuning {
    fn default() -> Self {
        BUILT_IN.clone()
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.as_bytes()).map_err(|cause| Error::BadTuning { cause })
    }
}

impl fmt::Display for Tuning {
    /// Gives each list a line of its own.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{\"rankfold_tuning\":{},\"groups\":[", Self::FORMAT_VERSION)?;
        for (number, rules) in self.groups.iter().enumerate() {
            let text = serde_json::to_string(rules).map_err(|_| fmt::Error)?;
            let text = text.replace("},\"", "},\n  \"").replace("]],\"", "]],\n  \"");
            write!(f, "{}\n {text}", if number == 0 { "" } else { "," })?;
        }
        f.write_str("\n]}\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Link;
    use crate::transport::Layout;

    #[test]
    fn the_built_in_table_covers_every_group_and_prints_as_its_file() {
        assert_eq!(BUILT_IN.to_string(), include_str!("built_in.json"));
        for (link, is_pcie) in [(Link::Peer, false), (Link::Peer, true), (Link::Host, false)] {
            for (world, max_ranks_per_gpu) in (1..=64).flat_map(|world| [(world, 1), (world, 2)]) {
                let (layout, max_blocks) = (Layout::new(32 << 20, world as usize), u32::MAX);
                let topology =
                    Topology { world, layout, max_ranks_per_gpu, link, is_pcie, max_blocks };
                assert!(BUILT_IN.rules(topology).scope.covers(topology));
            }
        }
    }
}
