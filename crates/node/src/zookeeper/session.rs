//! The three operations of ZooKeeper's client protocol that a claim needs.

use std::io;

use highwater_env::Env;
use highwater_env::net::Socket;
use highwater_metadata::Address;
use highwater_rpc::channel;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::probe::ANSWER_TIMEOUT;

const CREATE: i32 = 1;
const DELETE: i32 = 2;
const GET_CHILDREN: i32 = 8;
const NO_NODE: i32 = -101;
const NODE_EXISTS: i32 = -110;
const ALL_PERMISSIONS: i32 = 31;
const SESSION_TIMEOUT_MS: i32 = 10_000;
const MAX_FRAME_BYTES: usize = 1 << 20;

/// A session with one server, whose reads see all of its own writes and everything before them.
pub struct Session {
    socket: Box<dyn Socket>,
    requests: i32,
}

impl Session {
    pub async fn open(env: &Env, address: &Address) -> io::Result<Self> {
        Self::start(channel::dial(&*env.net, address).await.map_err(io::Error::other)?).await
    }

    pub async fn start(socket: Box<dyn Socket>) -> io::Result<Self> {
        let mut session = Self { socket, requests: 0 };
        // These are the protocol's version, the last transaction seen, the timeout, and no earlier session or password.
        let request = [&int(0)[..], &[0; 8], &int(SESSION_TIMEOUT_MS), &[0; 8], &sized(&[0; 16]), &[0]].concat();
        session.exchange(&request).await?;
        Ok(session)
    }

    /// Creates a persistent node without data, unless it exists.
    pub async fn create(&mut self, path: &str) -> io::Result<()> {
        let open_to_all = [&int(1)[..], &int(ALL_PERMISSIONS), &sized(b"world"), &sized(b"anyone")].concat();
        self.call(CREATE, path, &[&sized(b"")[..], &open_to_all, &int(0)].concat(), NODE_EXISTS).await.map(drop)
    }

    /// Deletes a node in whatever version, if it exists.
    pub async fn delete(&mut self, path: &str) -> io::Result<()> {
        self.call(DELETE, path, &int(-1), NO_NODE).await.map(drop)
    }

    /// Returns the names of a node's children. A node that does not exist has none.
    pub async fn children(&mut self, path: &str) -> io::Result<Vec<String>> {
        let Some(reply) = self.call(GET_CHILDREN, path, &[0], NO_NODE).await? else { return Ok(Vec::new()) };
        let mut rest = &reply[..];
        let mut names = Vec::new();
        for _ in 0..rest.read_i32().await? {
            let length = rest.read_u32().await? as usize;
            let name = rest.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?;
            names.push(String::from_utf8_lossy(name).into_owned());
        }
        Ok(names)
    }

    /// Returns the reply's body, or `None` if its error code is `harmless`.
    async fn call(&mut self, operation: i32, path: &str, rest: &[u8], harmless: i32) -> io::Result<Option<Vec<u8>>> {
        self.requests = self.requests % i32::MAX + 1;
        let request = [&int(self.requests)[..], &int(operation), &sized(path.as_bytes()), rest].concat();
        let reply = self.exchange(&request).await?;
        let mut body = &reply[..];
        let _request = body.read_i32().await?;
        let _transaction = body.read_i64().await?;
        match body.read_i32().await? {
            0 => Ok(Some(body.to_vec())),
            code if code == harmless => Ok(None),
            code => Err(io::Error::other(format!("it answers with error {code} for {path:?}"))),
        }
    }

    async fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        let exchange = async {
            self.socket.write_all(&sized(request)).await?;
            let length = self.socket.read_u32().await? as usize;
            if length > MAX_FRAME_BYTES {
                return Err(io::Error::other(format!("its answer has {length} bytes")));
            }
            let mut reply = vec![0; length];
            self.socket.read_exact(&mut reply).await?;
            Ok(reply)
        };
        timeout(ANSWER_TIMEOUT, exchange).await?
    }
}

fn int(value: i32) -> [u8; 4] {
    value.to_be_bytes()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
