//! PTX modules, and the ones that rankfold embeds.

use std::sync::LazyLock;

/// One PTX module, compiled for one or more GPU generations.
#[derive(Clone, Copy, Debug)]
pub struct Ptx(&'static [(u32, &'static str)]);

impl Ptx {
    /// Takes each generation (80 for sm_80) with its text. A GPU gets the newest that it can run.
    pub const fn new(targets: &'static [(u32, &'static str)]) -> Self {
        Self(targets)
    }

    /// The generation and text for a GPU, or else the oldest generation on offer, if any.
    pub(crate) fn pick(self, capability: u32) -> Result<(u32, &'static str), Option<u32>> {
        let targets = self.0.iter().copied();
        let runnable = targets.clone().filter(|&(target, _)| target <= capability);
        let oldest = || targets.map(|(target, _)| target).min();
        runnable.max_by_key(|&(target, _)| target).ok_or_else(oldest)
    }
}

/// The [`Ptx`] that `rankfold_build::PtxBuilder::build` has made under this name, in the package's build script.
#[macro_export]
macro_rules! include_ptx {
    ($name:literal) => {
        $crate::Ptx::new(::core::include!(::core::concat!(
            ::core::env!("OUT_DIR"),
            "/",
            $name,
            ".rs"
        )))
    };
}

macro_rules! embedded {
    ($($module:literal),*) => {
        /// One of rankfold's own modules.
        pub(crate) fn embedded(module: &str) -> Ptx {
            // Statics, because a device knows a loaded module by the address of its text.
            match module {
                $($module => {
                    static TARGETS: LazyLock<[(u32, &str); 2]> = LazyLock::new(|| [
                        (80, inflate(include_bytes!(concat!(env!("OUT_DIR"), "/sm_80/", $module, ".ptx")))),
                        (90, inflate(include_bytes!(concat!(env!("OUT_DIR"), "/sm_90/", $module, ".ptx")))),
                    ]);
                    Ptx(&*TARGETS)
                })*
                _ => unreachable!("the PTX is built from the catalog"),
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/modules.rs"));

fn inflate(deflated: &[u8]) -> &'static str {
    let text =
        miniz_oxide::inflate::decompress_to_vec(deflated).expect("the build script wrote it");
    String::from_utf8(text).expect("PTX is text").leak()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_gpu_gets_the_newest_ptx_that_it_can_run() {
        rankfold_kernels::catalog::for_each_entry(|entry| {
            for (capability, expected) in [(80, 80), (86, 80), (89, 80), (90, 90), (120, 90)] {
                let (target, text) = embedded(entry.module).pick(capability).unwrap();
                assert_eq!(target, expected);
                assert!(text.contains(&format!(".target sm_{expected}")));
                assert!(text.contains(&format!(".entry {}(", entry.name)));
            }
            assert_eq!(embedded(entry.module).pick(75), Err(Some(80)));
        });
    }
}
