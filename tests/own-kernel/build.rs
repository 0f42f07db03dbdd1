//! Compiles the kernels to PTX. The emulator runs their source, and needs none.

fn main() -> Result<(), rankfold_build::Error> {
    let targets: &[u32] = if cfg!(feature = "cuda") { &[80, 90] } else { &[] };
    rankfold_build::PtxBuilder::new("kernel").targets(targets).build("kernels")
}
