//! Comparing a batch's outputs with what they must be.

use anyhow::{Result, bail};

use super::calls::{Batch, Kind};
use super::expected::Inputs;

/// Holds every byte of every rank's output arena to what it must be.
pub(super) fn check(batch: &Batch, inputs: &Inputs, actual: &[Vec<u8>]) -> Result<()> {
    let ends = batch.calls.iter().skip(1).map(|call| call.output_bytes).chain([batch.output_bytes]);
    for (call, end) in batch.calls.iter().zip(ends) {
        let (values, dtype) = (inputs.result(call)?, call.dtype);
        let (mut result, part) = (dtype.to_bytes(&values), call.len / actual.len() * dtype.size());
        if let Kind::Norm { hidden, .. } = call.kind {
            let normed = &actual[0][call.outputs(0)][..result.len()];
            if !inputs.is_norm_of(normed, &values, dtype, hidden) {
                bail!("rank 0 has a wrong norm from {call:?}");
            }
            result = [normed, &result].concat();
        }
        for (rank, arena) in actual.iter().enumerate() {
            let (mut expected, start) =
                (vec![0; end - call.output_bytes], call.outputs(rank).start - call.output_bytes);
            let (place, mut written) = (&mut expected[start..][..result.len()], 0..result.len());
            if let Kind::ReduceScatter(_) = call.kind {
                written = rank * part..(rank + 1) * part;
                if call.in_place {
                    place.copy_from_slice(&dtype.to_bytes(inputs.input(call, rank)));
                }
            }
            place[written.clone()].copy_from_slice(&result[written]);
            if let Some(byte) =
                expected.iter().zip(&arena[call.output_bytes..]).position(|(a, b)| a != b)
            {
                let element = (byte as isize - start as isize).div_euclid(dtype.size() as isize);
                let buffers = if batch.is_registered { "registered" } else { "ordinary" };
                bail!(
                    "rank {rank} has a wrong element {element} from {call:?}, with {buffers} buffers"
                );
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soak::ON_EMULATOR;
    use crate::soak::rig::Rig;
    use rankfold::Communicator;

    #[test]
    fn a_flipped_sign_anywhere_in_an_arena_is_found() {
        let (mut rng, device) = (fastrand::Rng::with_seed(1), rankfold::Device::emulator());
        let comms = Communicator::for_devices(&[device.clone(), device]).unwrap();
        let mut rig = Rig::new(comms, ON_EMULATOR.max_len, &mut rng).unwrap();
        for _ in 0..4 {
            let batch = Batch::random(2, ON_EMULATOR, &mut rng);
            let mut arenas = rig.run(&batch, 1, &mut rng).unwrap();
            for _ in 0..50 {
                let (rank, byte) = (rng.usize(..2), rng.usize(..batch.output_bytes));
                arenas[rank][byte] ^= 0x80;
                assert!(
                    check(&batch, &rig.inputs[0], &arenas).is_err(),
                    "byte {byte} of rank {rank}"
                );
                arenas[rank][byte] ^= 0x80;
            }
        }
    }
}
