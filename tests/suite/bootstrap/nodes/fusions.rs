//! The norm's fusions across machines.

use std::slice;

use rankfold::Error;
use rankfold_tests::data::Type;
use rankfold_tests::fusion_call::{self, Entry, Spec};
use rankfold_tests::on_both;

use super::rig::{join, placed};
use crate::bootstrap::processes::rig::{assert_error, patient};
use crate::collectives::fusions::{GROUPS, SCALES, TOKEN, groups, with_everything};

fn on_two_machines(dtype: Type, rows: usize) -> Spec {
    Spec { machines: 2, ..Spec::new(dtype, rows, 256) }
}

on_both! {
    fn every_fusion_has_the_bits_of_the_reference(backend) {
        for machines in ["ab", "aabb"] {
            placed(machines).run(|me| {
                let mut comm = join(&patient(), backend, me).unwrap();
                let all = with_everything(on_two_machines(Type::Bf16, 3));
                let mut specs = vec![all, Spec { entry: Entry::Split, ..all }, Spec { dtype: Type::F32, misalignment: 13, ..all }];
                specs.extend(SCALES.map(|scale| Spec { fp8: Some(scale), in_place: true, ..on_two_machines(Type::F16, 2) }));
                fusion_call::run(slice::from_mut(&mut comm), &specs, 1);
            });
        }
    }

    fn a_sharded_residual_takes_any_number_of_rows(backend) {
        for machines in ["ab", "aabb"] {
            placed(machines).run(|me| {
                let mut comm = join(&patient(), backend, me).unwrap();
                let specs = [0, 1, me.world, me.world + 1].map(|rows| {
                    let plain = Spec { sharded: true, ..on_two_machines(Type::Bf16, rows) };
                    let only = |scale| Spec { fp8: Some(scale), fp8_only: true, in_place: true, ..plain };
                    [plain, with_everything(plain), only(SCALES[0]), only(GROUPS), only(groups(true, true))]
                });
                fusion_call::run(slice::from_mut(&mut comm), specs.as_flattened(), 2);
            });
        }
    }

    fn fusions_that_differ_between_machines_poison_the_codes_and_scales(backend) {
        placed("aabb").run(|me| {
            for (sharded, entry) in [(false, Entry::Fused), (false, Entry::Split), (true, Entry::Fused)] {
                let mut comm = join(&patient(), backend, me).unwrap();
                let fp8 = Some(if me.rank < 2 { TOKEN } else { GROUPS });
                let spec = Spec { fp8, sharded, entry, ..on_two_machines(Type::Bf16, 5) };
                let mut call = spec.prepare(slice::from_ref(&comm), &mut fastrand::Rng::with_seed(3));
                me.barrier();
                assert_error!(call.enqueue(&mut comm).and_then(|()| comm.queue().synchronize()), Error::Mismatch { .. });
                assert_error!(comm.queue().synchronize(), Error::Mismatch { .. });
                drop(comm);
                assert!(call.is_poisoned(me.rank), "{spec:?}");
            }
        });
    }
}
