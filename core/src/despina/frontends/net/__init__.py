"""What every port needs, whatever its protocol: a listener, TLS, access checks and admission."""
