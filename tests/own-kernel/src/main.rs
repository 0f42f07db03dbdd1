//! Launches both kernels, and checks them against plain loops.

mod matvec;
mod softmax;

use rankfold::{Communicator, Device, Ptx, Result};

/// From `build.rs`.
const PTX: Ptx = rankfold::include_ptx!("kernels");

fn main() -> Result<()> {
    let device = Device::auto()?; // the first GPU, or else the emulator
    softmax::check(&device, PTX)?;
    matvec::check(&mut Communicator::for_devices(&[device.clone(), device.clone()])?, PTX)?;
    println!("the softmax and the matrix-vector product are right on {device}");
    Ok(())
}
