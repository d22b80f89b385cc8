package testdb

import "testing"

// Run these with -benchtime Nx under time(1), which counts the servers' CPU too.

func BenchmarkStartServer(b *testing.B) {
	for _, e := range []Engine{Postgres, MySQL} {
		b.Run(string(e), func(b *testing.B) {
			for b.Loop() {
				s, err := throwaway(e)
				need(b, string(e), err)
				s.close()
			}
		})
	}
}

func BenchmarkDatabase(b *testing.B) {
	for _, e := range []Engine{Postgres, MySQL} {
		b.Run(string(e), func(b *testing.B) {
			s, err := shared[e]()
			need(b, string(e), err)
			for b.Loop() {
				d := s.newDatabase(b)
				if err := d.Open(b).Exec("CREATE TABLE items (n int PRIMARY KEY)").Error; err != nil {
					b.Fatal(err)
				}
				d.drop(b)
			}
		})
	}
}
