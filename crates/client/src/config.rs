//! The settings that all three clients share, and the checks of their ranges.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use highwater_security::{Credentials, Protocol};

use crate::dialer::{Dialer, TcpDialer};
use crate::property::{ConfigError, Property};
use crate::security::SecurityConfig;

#[derive(Clone, Debug)]
pub(crate) struct CommonConfig {
    pub bootstrap: String,
    pub client_id: String,
    pub connect_timeout: Duration,
    pub request_timeout: Duration,
    pub api_timeout: Duration,
    pub retry_backoff: Duration,
    pub metadata_max_age: Duration,
    pub security: SecurityConfig,
    /// Ready-made credentials, which replace `security`.
    pub credentials: Option<Credentials>,
    pub dialer: Arc<dyn Dialer>,
}

impl CommonConfig {
    pub fn new(bootstrap: String) -> Self {
        Self {
            bootstrap,
            client_id: "highwater".to_owned(),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            api_timeout: Duration::from_secs(60),
            retry_backoff: Duration::from_millis(100),
            metadata_max_age: Duration::from_secs(300),
            security: SecurityConfig::default(),
            credentials: None,
            dialer: Arc::new(TcpDialer),
        }
    }

    pub fn set(&mut self, property: Property<'_>) -> Result<(), ConfigError> {
        match property.name {
            "bootstrap.servers" => self.bootstrap = property.value.to_owned(),
            "client.id" => self.client_id = property.value.to_owned(),
            "socket.connection.setup.timeout.ms" => self.connect_timeout = property.milliseconds()?,
            "request.timeout.ms" => self.request_timeout = property.milliseconds()?,
            "default.api.timeout.ms" => self.api_timeout = property.milliseconds()?,
            "retry.backoff.ms" => self.retry_backoff = property.milliseconds()?,
            "metadata.max.age.ms" => self.metadata_max_age = property.milliseconds()?,
            _ => self.security.set(property)?,
        }
        Ok(())
    }

    /// Checks every setting, and returns the bootstrap addresses.
    pub fn validate(&self) -> Result<Vec<String>, ConfigError> {
        check_range("client.id's length", self.client_id.len(), 0..=i16::MAX as usize)?;
        check_duration("socket.connection.setup.timeout.ms", self.connect_timeout, 1)?;
        check_duration("request.timeout.ms", self.request_timeout, 1)?;
        check_duration("default.api.timeout.ms", self.api_timeout, 1)?;
        check_duration("retry.backoff.ms", self.retry_backoff, 1)?;
        check_duration("metadata.max.age.ms", self.metadata_max_age, 1)?;
        let entries = self.bootstrap.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let addresses = entries.map(|entry| bootstrap_address(entry, self.security.protocol()));
        let addresses = addresses.collect::<Result<Vec<_>, _>>()?;
        if addresses.is_empty() {
            return Err(ConfigError::invalid("bootstrap.servers", "is empty"));
        }
        Ok(addresses)
    }
}

/// The largest size or time that the protocol can carry.
pub(crate) const WIRE_MAX: usize = i32::MAX as usize;

pub(crate) fn check_range(name: &str, value: usize, range: RangeInclusive<usize>) -> Result<(), ConfigError> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(ConfigError::invalid(name, format!("must be from {} to {}, not {value}", range.start(), range.end())))
}

/// Checks the range of a duration. The upper bound also keeps deadlines from overflowing.
pub(crate) fn check_duration(name: &str, value: Duration, least_milliseconds: usize) -> Result<(), ConfigError> {
    check_range(name, value.as_millis().try_into().unwrap_or(usize::MAX), least_milliseconds..=WIRE_MAX)
}

pub(crate) fn wire_milliseconds(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

fn bootstrap_address(entry: &str, protocol: Protocol) -> Result<String, ConfigError> {
    let address = match entry.split_once("://").and_then(|(name, rest)| Some((Protocol::named(name)?, rest))) {
        Some((named, address)) if named == protocol => address,
        Some(_) => {
            let problem = format!("has {entry:?}, but security.protocol is {protocol}");
            return Err(ConfigError::invalid("bootstrap.servers", problem));
        }
        None => entry,
    };
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() => {
            Ok(address.to_owned())
        }
        _ => Err(ConfigError::invalid("bootstrap.servers", format!("must list HOST:PORT, not {entry:?}"))),
    }
}

/// The methods that every builder has. The builder keeps its [`CommonConfig`] in a field named `common`.
macro_rules! common_builder_methods {
    () => {
        /// `client.id`: the name that brokers see. The default is `highwater`.
        pub fn client_id(mut self, id: impl Into<String>) -> Self {
            self.common.client_id = id.into();
            self
        }

        /// Encrypts every connection, as `security.protocol` SSL or SASL_SSL does.
        pub fn tls(mut self, tls: $crate::Tls) -> Self {
            self.common.security.use_tls(tls);
            self
        }

        /// Logs in on every connection, as `security.protocol` SASL_SSL or SASL_PLAINTEXT does. PLAIN without
        /// [`tls`](Self::tls) is refused, unless that property allows it.
        pub fn login(
            mut self,
            mechanism: $crate::Mechanism,
            user: impl Into<String>,
            password: impl Into<String>,
        ) -> Self {
            self.common.security.use_login(mechanism, user.into(), password.into());
            self
        }

        /// `socket.connection.setup.timeout.ms`: the time allowed for connecting to a broker. The default is 10 s.
        pub fn connect_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.common.connect_timeout = timeout;
            self
        }

        /// `request.timeout.ms`: the time allowed for one response. The default is 30 s.
        pub fn request_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.common.request_timeout = timeout;
            self
        }

        /// `retry.backoff.ms`: the pause before a retry. The default is 100 ms.
        pub fn retry_backoff(mut self, backoff: std::time::Duration) -> Self {
            self.common.retry_backoff = backoff;
            self
        }

        /// Opens connections with `dialer` instead of TCP. This is for Highwater's own simulator.
        #[cfg(feature = "inspect")]
        #[doc(hidden)]
        pub fn dialer(mut self, dialer: std::sync::Arc<dyn $crate::Dialer>) -> Self {
            self.common.dialer = dialer;
            self
        }
    };
}
pub(crate) use common_builder_methods;

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(bootstrap: &str) -> Result<Vec<String>, ConfigError> {
        CommonConfig::new(bootstrap.to_owned()).validate()
    }

    #[test]
    fn bootstrap_servers_are_a_list_of_hosts_and_ports() {
        assert_eq!(addresses("a:1, PLAINTEXT://b:2,[::1]:3,").unwrap(), ["a:1", "b:2", "[::1]:3"]);
        for bad in ["", "host", ":1", "host:99999", "SSL://host:1"] {
            assert!(addresses(bad).unwrap_err().to_string().starts_with("bootstrap.servers"), "{bad}");
        }
    }

    #[test]
    fn a_time_that_would_overflow_is_refused() {
        let config = CommonConfig { request_timeout: Duration::MAX, ..CommonConfig::new("a:1".to_owned()) };
        assert!(config.validate().unwrap_err().to_string().starts_with("request.timeout.ms must be from 1 to"));
    }
}
