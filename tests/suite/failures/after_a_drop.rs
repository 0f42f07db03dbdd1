//! A failure outlives its communicator, and no late peer changes what safe code has got back.

use std::time::Duration;

use rankfold::{Algorithm, Error, Op};
use rankfold_tests::backend::builder;
use rankfold_tests::on_both;

use crate::bootstrap::processes::rig::assert_error;
use crate::failures::timeouts::{assert_healthy, blame};

on_both! {
    fn an_abort_shows_at_the_first_wait_after_a_drop(backend) {
        let mut ranks = backend.group(2);
        let queue = ranks[0].queue().clone();
        let mut values = queue.upload(&[1u32; 5]).unwrap();
        ranks[0].broadcast(&mut values, 1).unwrap();
        ranks[0].abort_handle().abort();
        // A call that is refused does not stand in for the wait.
        assert_error!(ranks[0].barrier(), Error::Aborted { .. });
        drop(ranks);
        assert_error!(values.to_vec(), Error::Aborted { rank: 0, .. });
        assert_eq!(values.to_vec().unwrap(), [u32::MAX; 5]);
    }

    fn a_new_group_takes_the_queues_of_one_that_was_aborted(backend) {
        let ranks = backend.group(2);
        let queues: Vec<_> = ranks.iter().map(|comm| comm.queue().clone()).collect();
        ranks.iter().for_each(|comm| comm.abort_handle().abort());
        drop(ranks);
        assert_healthy(&mut builder().for_queues(&queues).unwrap());
    }

    fn a_registered_buffer_comes_back_only_once_no_peer_can_write_to_it(backend) {
        let settings = builder().timeout(Duration::from_millis(100));
        let mut ranks = settings.for_devices(&backend.devices(2)).unwrap();
        let (mut late, mut early) = (ranks.remove(1), ranks.remove(0));
        let [mut a, mut b] = [&early, &late].map(|comm| comm.registered_zeros::<f32>(3000).unwrap());
        early.all_reduce_in_place(&mut a, Op::Sum.using(Algorithm::Pull)).unwrap();
        assert_eq!(blame(&a.to_vec()), (0, 1));
        drop(early);
        assert_eq!(blame(&a.write(&[7.0; 3000])), (0, 1));

        late.all_reduce_in_place(&mut b, Op::Sum.using(Algorithm::Pull)).unwrap();
        drop(late);
        assert_eq!(blame(&b.to_vec()), (1, 0));
        // The late rank found the header revoked, and left the poison alone.
        assert!(a.to_vec().unwrap().iter().all(|value| value.to_bits() == u32::MAX));
        a.write(&[7.0; 3000]).unwrap();
        assert_eq!(a.to_vec().unwrap(), [7.0; 3000]);
    }
}
