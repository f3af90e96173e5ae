use super::*;
use crate::Secret;

/// This name needs escaping.
const USER: &str = "a,b=c";

struct OneUser(Secret, [Credential; 2]);

impl OneUser {
    fn new() -> Self {
        Self("right".into(), Hash::ALL.map(|hash| Credential::from_password(hash, b"right")))
    }
}

impl Users for OneUser {
    fn password(&self, user: &str) -> Option<&Secret> {
        (user == USER).then_some(&self.0)
    }

    fn credential(&self, user: &str, hash: Hash) -> Option<Credential> {
        (user == USER).then(|| self.1[hash as usize].clone())
    }
}

fn login(mechanism: Mechanism, user: &str, password: &str) -> Login {
    Login { mechanism, user: user.to_owned(), password: password.into() }
}

fn log_in(users: &OneUser, login: &Login) -> Result<String, AuthenticationError> {
    let ((mut client, mut message), mut server) = (login.start(), Server::new(login.mechanism));
    loop {
        match server.step(users, &message)? {
            Step::Challenge(next, challenge) => (server, message) = (next, client.step(&challenge).unwrap().unwrap()),
            Step::LoggedIn { user, reply } => {
                assert_eq!(client.step(&reply), Ok(None));
                return Ok(user);
            }
        }
    }
}

#[test]
fn each_mechanism_takes_the_right_password_only_and_hides_who_exists() {
    let users = OneUser::new();
    for mechanism in Mechanism::ALL {
        assert_eq!(log_in(&users, &login(mechanism, USER, "right")).as_deref(), Ok(USER));
        for (user, password) in [(USER, "wrong"), (USER, ""), ("nobody", "right")] {
            assert_eq!(
                log_in(&users, &login(mechanism, user, password)),
                Err(AuthenticationError::Wrong { user: user.into() })
            );
        }
    }
}

#[test]
fn the_client_follows_the_example_of_rfc_7677_and_notices_an_impostor() {
    let login = login(Mechanism::Scram(Hash::Sha256), "user", "pencil");
    let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    let (mut client, first) = login.start_with("rOprNGfwEbeRWgbNEkqO".to_owned());
    assert_eq!(first, b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO");
    let challenge = |iterations| format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i={iterations}").into_bytes();
    assert_eq!(client.step(&challenge(1)), Err(ClientError::Iterations(1)));
    let proof = format!("c=biws,r={nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
    assert_eq!(client.step(&challenge(4096)), Ok(Some(proof.into_bytes())));
    assert_eq!(client.step(b"v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="), Err(ClientError::Impostor));
    assert_eq!(client.step(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="), Ok(None));
}

#[test]
fn a_recorded_login_cannot_be_played_again() {
    let users = OneUser::new();
    let login = login(Mechanism::Scram(Hash::Sha256), USER, "right");
    let (mut client, first) = login.start();
    let greet = || match Server::new(login.mechanism).step(&users, &first) {
        Ok(Step::Challenge(server, challenge)) => (server, challenge),
        _ => panic!("no challenge"),
    };
    let (server, challenge) = greet();
    let proof = client.step(&challenge).unwrap().unwrap();
    assert!(matches!(server.step(&users, &proof), Ok(Step::LoggedIn { .. })));
    assert!(greet().0.step(&users, &proof).is_err());
}

#[test]
fn nobody_acts_for_another() {
    let users = OneUser::new();
    let refusal = |mechanism, message: &str| Server::new(mechanism).step(&users, message.as_bytes()).err();
    assert_eq!(refusal(Mechanism::Plain, &format!("root\0{USER}\0right")), Some(AuthenticationError::Impersonation));
    assert_eq!(refusal(Mechanism::Plain, &format!("{USER}\0{USER}\0right")), None);
    assert_eq!(refusal(Mechanism::Scram(Hash::Sha256), "n,a=root,n=u,r=x"), Some(AuthenticationError::Impersonation));
}
