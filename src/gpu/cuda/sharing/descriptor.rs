//! Hands a file descriptor to the same user's other processes on this host.
//!
//! It goes over an abstract Unix socket, because containers forbid `pidfd_getfd`.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// Gives the descriptor to whoever asks by name, until it is dropped.
pub(super) struct Offer {
    pub name: Vec<u8>,
    descriptor: Option<Arc<OwnedFd>>,
}

impl Offer {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        let name = format!(
            "linkgauge-{}-{:016x}",
            std::process::id(),
            fastrand::u64(..)
        );
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        let descriptor = Arc::new(descriptor);
        let offered = Arc::downgrade(&descriptor);
        std::thread::Builder::new().spawn(move || {
            while let (Ok((asker, _)), Some(descriptor)) = (listener.accept(), offered.upgrade()) {
                // The asker reports a failure.
                let _ = give(&asker, &descriptor);
            }
        })?;
        Ok(Self {
            name: name.into(),
            descriptor: Some(descriptor),
        })
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.descriptor = None;
        // Wakes the thread, which finds nothing left to give.
        let _ = connect(&self.name);
    }
}

fn connect(name: &[u8]) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
}

/// An abstract socket has no permissions of its own.
fn check_user(peer: &UnixStream) -> io::Result<()> {
    let is_ours = sockopt::socket_peercred(peer)?.uid == rustix::process::geteuid();
    is_ours.ok_or(io::ErrorKind::PermissionDenied.into())
}

fn give(asker: &UnixStream, descriptor: &OwnedFd) -> io::Result<()> {
    check_user(asker)?;
    let (mut space, descriptors) = ([MaybeUninit::uninit(); CONTROL_BYTES], [descriptor.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(
        asker,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

pub(super) fn fetch(name: &[u8]) -> io::Result<OwnedFd> {
    let owner = connect(name)?;
    check_user(&owner)?;
    owner.set_read_timeout(Some(Duration::from_secs(10)))?;
    let (mut space, mut byte) = ([MaybeUninit::uninit(); CONTROL_BYTES], [0]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut data = [IoSliceMut::new(&mut byte)];
    rustix::io::retry_on_intr(|| {
        recvmsg(&owner, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or(io::ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use super::*;

    #[test]
    fn an_offer_serves_many_and_closes_its_descriptor_when_dropped() {
        let (reader, writer) = io::pipe().unwrap();
        let offer = Offer::new(writer.into()).unwrap();
        let name = offer.name.clone();
        for word in ["one ", "two"] {
            File::from(fetch(&name).unwrap())
                .write_all(word.as_bytes())
                .unwrap();
        }
        drop(offer);
        assert_eq!(io::read_to_string(reader).unwrap(), "one two");
        assert!(fetch(&name).is_err());
    }
}
