//! Throttles a client with a real quota, so that it meets the brokers' own throttle times and muting.

use std::time::Duration;

use highwater_client::admin::QuotaEntity;
use highwater_metadata::display::{List, Text};
use highwater_metadata::quota::QuotaKind;
use tokio::time::timeout;

use super::{Applied, Fault, Target, applied};
use crate::throttles::Throttle;
use crate::values::parse_byte_rate;
use crate::{Cluster, Error};

const DEFAULT_RATE: u64 = 10_000;
const KINDS: [QuotaKind; 2] = [QuotaKind::ProducerByteRate, QuotaKind::ConsumerByteRate];
/// This is long enough for an election after a heal.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(15);

impl Cluster {
    /// Lets the clients with this `client.id` produce, and fetch, only so many bytes per second on each broker, until
    /// [`heal`](Self::heal). Both need an active controller.
    pub async fn throttle_client(&self, client_id: &str, bytes_per_second: u64) -> Result<(), Error> {
        self.apply(&Fault::Throttle { client: client_id.to_owned(), rate: bytes_per_second }).await.map(drop)
    }

    pub(super) async fn apply_throttle(&self, client: &str, rate: u64) -> Result<Applied, Error> {
        let entity = QuotaEntity::client_id(client);
        let all = with_controller(client, self.controller_admin().await.list_quotas()).await?;
        let own = all.iter().find(|quotas| quotas.entity == entity);
        let before = KINDS.map(|kind| own?.values.get(kind.name()).copied());
        self.set_byte_rates(client, [Some(rate as f64); 2]).await?;
        self.shared.throttles.lock().entry(client.to_owned()).or_insert(Throttle { rate, before }).rate = rate;
        Ok(applied(&[], format!("throttled client {} to {rate} bytes per second", Text(client))))
    }

    /// Ends the throttles of the clients among `targets`, or all if there are no targets, and adds that to `healed`.
    pub(super) async fn heal_throttles(&self, targets: &[Target], mut healed: Applied) -> Result<Applied, Error> {
        let mut clients: Vec<_> = self.shared.throttles.lock().keys().cloned().collect();
        clients.retain(|client| targets.is_empty() || targets.contains(&Target::Client(client.clone())));
        for client in &clients {
            self.end_throttle(client).await?;
        }
        if !clients.is_empty() {
            healed.message += &format!(", and ended the throttle of {}", List(clients.iter().map(|id| Text(id))));
        }
        Ok(healed)
    }

    /// Returns each throttled client, with its fault as text.
    pub(super) fn throttles(&self) -> Vec<(String, String)> {
        let throttles = self.shared.throttles.lock();
        let text = |client: &String, rate| Fault::Throttle { client: client.clone(), rate }.to_string();
        throttles.iter().map(|(client, throttle)| (client.clone(), text(client, throttle.rate))).collect()
    }

    pub(super) async fn end_throttle(&self, client: &str) -> Result<(), Error> {
        let Some(Throttle { before, .. }) = self.shared.throttles.lock().get(client).copied() else { return Ok(()) };
        self.set_byte_rates(client, before).await?;
        self.shared.throttles.lock().remove(client);
        Ok(())
    }

    async fn set_byte_rates(&self, client: &str, rates: [Option<f64>; 2]) -> Result<(), Error> {
        let values = Vec::from_iter(KINDS.map(QuotaKind::name).into_iter().zip(rates));
        with_controller(client, self.controller_admin().await.alter_quotas(&QuotaEntity::client_id(client), &values))
            .await
    }
}

/// Parses what follows the verb.
pub(super) fn parse(words: &[&str]) -> Result<Fault, String> {
    let mut rate = DEFAULT_RATE;
    let mut targets = Vec::new();
    let mut words = words.iter();
    while let Some(&word) = words.next() {
        match word.strip_prefix("--rate=") {
            Some(value) => rate = parse_byte_rate(value)?,
            None if word == "--rate" => rate = parse_byte_rate(words.next().copied().unwrap_or_default())?,
            None if word.starts_with("--") => return Err(format!("throttle has no option {word:?}")),
            None => targets.push(word.parse()?),
        }
    }
    match &targets[..] {
        [Target::Client(client)] => Ok(Fault::Throttle { client: client.clone(), rate }),
        _ => Err("throttle needs one client, as in: throttle client:billing --rate 10KB".to_owned()),
    }
}

async fn with_controller<T>(
    client: &str,
    call: impl Future<Output = Result<T, highwater_client::Error>>,
) -> Result<T, Error> {
    let cause = match timeout(CONTROLLER_TIMEOUT, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "no broker with an active controller answers".to_owned(),
    };
    Err(Error::Unavailable(format!("cannot change the quota of client {}: {cause}", Text(client))))
}
