"""The real sessions, writer and feed on servers in memory, in virtual time. One seed decides everything."""
