"""Everything drawn on the terminal. Nothing else imports Rich."""
