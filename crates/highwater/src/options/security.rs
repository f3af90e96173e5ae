//! The security options: a properties file, TLS and SASL.

use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use highwater_client::{Mechanism, Tls};
use highwater_metadata::display::Text;

use super::{file, password};
use crate::failure::Failure;

const PASSWORD_VARIABLE: &str = "HIGHWATER_CLIENT_PASSWORD";

#[derive(Args)]
#[command(next_help_heading = "TLS and login")]
pub struct Security {
    /// A file of client properties, as for Kafka's tools
    #[arg(long, global = true, value_name = "FILE", env = "HIGHWATER_COMMAND_CONFIG")]
    command_config: Option<PathBuf>,
    /// Log in as this user. The password comes from --password-file, $HIGHWATER_CLIENT_PASSWORD or a prompt
    #[arg(long, global = true, value_name = "NAME", env = "HIGHWATER_CLIENT_USER")]
    user: Option<String>,
    /// A file whose first line is that user's password
    #[arg(long, global = true, value_name = "FILE", env = "HIGHWATER_CLIENT_PASSWORD_FILE")]
    password_file: Option<PathBuf>,
    /// PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512 [default: SCRAM-SHA-256]
    #[arg(long, global = true, value_name = "NAME", env = "HIGHWATER_CLIENT_SASL_MECHANISM")]
    sasl_mechanism: Option<Mechanism>,
    /// Use TLS. Each of the next three implies it
    #[arg(long, global = true, env = "HIGHWATER_CLIENT_TLS", value_parser = BoolishValueParser::new())]
    tls: bool,
    /// Trust the PEM certificates in this file instead of the system's
    #[arg(long, global = true, value_name = "FILE", env = "HIGHWATER_CLIENT_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Show this PEM certificate to the brokers
    #[arg(long, global = true, value_name = "FILE", env = "HIGHWATER_CLIENT_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key, unless it is in the same file
    #[arg(long, global = true, value_name = "FILE", env = "HIGHWATER_CLIENT_TLS_KEY")]
    tls_key: Option<PathBuf>,
}

/// The resolved security options. They are resolved once, because a pipe or a prompt can be read only once.
pub struct Access {
    pub properties: Vec<(String, String)>,
    pub tls: Option<Tls>,
    pub login: Option<(Mechanism, String, String)>,
}

impl Security {
    pub fn has_file(&self) -> bool {
        self.command_config.is_some()
    }

    pub fn resolve(&self) -> Result<Access, Failure> {
        let mut properties = self.command_config.as_deref().map(file::properties).transpose()?.unwrap_or_default();
        let mut add = |name: &str, value: String| properties.push((name.to_owned(), value));
        if let Some(mechanism) = self.sasl_mechanism {
            add("sasl.mechanism", mechanism.to_string());
        }
        let password = match &self.password_file {
            Some(path) => Some(password::from_file(path)?),
            None => password_variable()?,
        };
        // Without --user it completes a file's login, or is refused as unused.
        if let Some(password) = password {
            add("sasl.password", password);
        }
        let login = self.user.as_deref().map(|user| login(user, &properties)).transpose()?;
        Ok(Access { tls: self.tls()?, login, properties })
    }

    fn tls(&self) -> Result<Option<Tls>, Failure> {
        let tls = self.tls_ca.iter().fold(Tls::new(), Tls::trust);
        match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), key) => Ok(Some(tls.identity(certificate, key.as_ref().unwrap_or(certificate)))),
            (None, Some(_)) => Err(Failure::usage("--tls-key needs --tls-cert")),
            (None, None) => Ok((self.tls || self.tls_ca.is_some()).then_some(tls)),
        }
    }
}

fn login(user: &str, properties: &[(String, String)]) -> Result<(Mechanism, String, String), Failure> {
    let last = |start| properties.iter().rfind(|(name, _)| name.starts_with(start)).map(|(_, value)| value.clone());
    let mechanism = last("sasl.mechanism").map_or(Ok(Mechanism::ScramSha256), |name| name.parse())?;
    let password = match last("sasl.password") {
        None => password::from_terminal(&format!("Password for {}: ", Text(user)))?,
        given => given,
    };
    let missing = || Failure::Usage(format!("--user needs a password; give --password-file or ${PASSWORD_VARIABLE}"));
    Ok((mechanism, user.to_owned(), password.ok_or_else(missing)?))
}

/// Reads the password variable. The argument parser does not, so that no help text or error can show the password.
fn password_variable() -> Result<Option<String>, Failure> {
    let password = std::env::var_os(PASSWORD_VARIABLE).filter(|password| !password.is_empty());
    let not_text = |_| Failure::Refused(format!("${PASSWORD_VARIABLE} is not UTF-8"));
    password.map(|password| password.into_string().map_err(not_text)).transpose()
}
