//! The name of a group's socket, and how both ends of a connection prove that they belong to it.

use std::time::Instant;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::socket::{Broken, Connection};
use super::wire::Message;
use crate::Result;
use crate::bootstrap::id::random;
use crate::bootstrap::machine::host_id;
use crate::{Id, Job};

// Names and proofs never change, or two versions could not connect to find that they differ.
const NAME: &[u8] = b"name:";
const MEMBER: &[u8] = b"member:";
const ROOT: &[u8] = b"hub:";

/// What the ranks of a group have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Key<'a> {
    Id(&'a Id),
    Job(&'a Job),
}

#[derive(Clone)]
pub(super) struct Credentials {
    /// The root's socket.
    pub name: String,
    pub secret: [u8; 32],
    /// The user that a peer must run as, where the secret can be guessed.
    pub uid: Option<u32>,
}

impl Credentials {
    pub fn new(key: Key<'_>) -> Result<Self> {
        let (secret, uid) = match key {
            Key::Id(id) => (id.secret()?, None),
            Key::Job(job) => (job.name()?, Some(rustix::process::geteuid().as_raw())),
        };
        let name = socket_name(&mac(&secret, &[NAME, &host_id()]).finalize().into_bytes().into());
        Ok(Self { name, secret, uid })
    }

    /// The root's first step. It gives the nonce that the answer must cover.
    pub fn challenge(&self, member: &Connection) -> Result<[u8; 32], Broken> {
        self.check_user(member)?;
        let nonce = random()?;
        member.send_now(&Message::Challenge { nonce })?;
        Ok(nonce)
    }

    /// The root's second step: checks the member's proof, and only then gives its own.
    pub fn verify(
        &self,
        member: &Connection,
        challenge: &[u8; 32],
        answer: &Message,
    ) -> Result<(), Broken> {
        let Message::Answer { nonce, mac } = answer else { return Err(Broken::Peer) };
        self.proof(MEMBER, challenge, nonce).verify_slice(mac).map_err(|_| Broken::Peer)?;
        if !member.peer_is_named(&socket_name(nonce)) {
            return Err(Broken::Peer);
        }
        let mac = self.proof(ROOT, challenge, nonce).finalize().into_bytes().into();
        member.send_now(&Message::Proof { mac })
    }

    /// A member's side: a connection to a root that has proved itself.
    pub fn call(&self, deadline: Instant) -> Result<Connection, Broken> {
        let nonce = random()?;
        let mut root = Connection::open(&socket_name(&nonce), &self.name)?.ok_or(Broken::Peer)?;
        self.check_user(&root)?;
        let (Message::Challenge { nonce: challenge }, _) = root.receive(deadline)? else {
            return Err(Broken::Peer);
        };
        let mac = self.proof(MEMBER, &challenge, &nonce).finalize().into_bytes().into();
        root.send_now(&Message::Answer { nonce, mac })?;
        let (Message::Proof { mac }, _) = root.receive(deadline)? else { return Err(Broken::Peer) };
        self.proof(ROOT, &challenge, &nonce).verify_slice(&mac).map_err(|_| Broken::Peer)?;
        Ok(root)
    }

    fn check_user(&self, peer: &Connection) -> Result<(), Broken> {
        if self.uid.is_none_or(|uid| peer.peer_is_user(uid)) { Ok(()) } else { Err(Broken::Peer) }
    }

    fn proof(&self, role: &[u8], challenge: &[u8; 32], nonce: &[u8; 32]) -> Hmac<Sha256> {
        mac(&self.secret, &[role, challenge, nonce])
    }
}

pub(super) fn socket_name(bytes: &[u8; 32]) -> String {
    bytes.iter().fold("rankfold-".into(), |name, byte| format!("{name}{byte:02x}"))
}

fn mac(secret: &[u8; 32], fields: &[&[u8]]) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
    fields.iter().fold(mac, Mac::chain_update)
}
