//! One source, built on `cudarc::nccl` and on rankfold, gives the same bits on both.

use std::fs;
use std::path::PathBuf;

use cudarc::driver::CudaContext;
use rankfold_tests::backend::claim_gpus;
use rankfold_tests::children::Child;

use super::programs::library_path_with;
use crate::bootstrap::nodes::rig::over_loopback;

const WORLD: usize = 2;

/// Each call's name and output.
type Results = Vec<(String, Vec<u8>)>;

mod theirs {
    use cudarc::nccl;
    include!("engine.rs");
}

mod ours {
    use rankfold::cudarc as nccl;
    include!("engine.rs");
}

#[test]
fn gpu_results_are_those_of_nccl() {
    compare_on(find_nccl());
}

#[test]
#[ignore = "a bundle's `run.sh libnccl` runs it, with the library that it has"]
fn our_own_library_serves_cudarc_unchanged() {
    compare_on(std::env::var_os("RANKFOLD_LIBNCCL").expect("it names the library").into());
}

/// Has `cudarc::nccl` load that `library`.
fn compare_on(library: PathBuf) {
    let _alone = claim_gpus();
    let folder = tempfile::tempdir().unwrap();
    // cudarc does not look for the name that NCCL is installed under.
    std::os::unix::fs::symlink(library, folder.path().join("libnccl.so")).unwrap();
    let libraries = library_path_with(folder.path());
    over_loopback(WORLD).env("LD_LIBRARY_PATH", |_| &libraries).run(move |me| {
        // A child uses its parent's folder, and exits without dropping anything.
        drop(folder);
        be_rank(me);
    });
}

fn be_rank(me: &Child) {
    let barrier = |bytes: &[u8]| me.all_gather(bytes).remove(0);
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let ours = ours::run(stream.clone(), me.rank, barrier).unwrap();
    let theirs = theirs::run(stream, me.rank, barrier).unwrap();
    let differing: Vec<_> =
        ours.iter().zip(&theirs).filter(|(a, b)| a != b).map(|(a, _)| &a.0).collect();
    assert!(differing.is_empty(), "these differ from NCCL's: {differing:?}");
    assert_eq!(ours.len(), 7 * 9 + 2 * 5);
}

fn find_nccl() -> PathBuf {
    // SAFETY: loading NCCL starts nothing, and it stays loaded.
    let library = unsafe { libloading::Library::new("libnccl.so.2") };
    std::mem::forget(library.expect("this test needs NCCL"));
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.contains("/libnccl.so")).unwrap().into()
}
